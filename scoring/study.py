"""A page for finding out what a model learned: its confusions, its words and its worst errors."""

import string
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import metrics
from formats import NO_LABEL, NON_ENTAILMENT
from method import Method
from scoring.figures import labels_of
from scoring.predictions import Prediction
from scoring.views import Explanation, page, safe
from settings import Size

ROWS = 25  # that are shown: so many errors, and so many others
WORDS = 15  # that are listed for a class
LEAST_COUNT = 5  # of rows with a word, for its mean to be listed
WIDEST = 20  # classes in a confusion matrix


def study_page(
    title: str, predictions: list[Prediction], model: Method, sizes: Sequence[Size]
) -> str:
    labels = model.schema.labels
    predicted, gold = labels_of(predictions)
    known = gold != NO_LABEL
    wrong = np.flatnonzero(known & (predicted != gold)).tolist()
    errors = sorted(wrong, key=lambda i: -predictions[i].probabilities.max())[:ROWS]
    drawn = [i for i in np.random.default_rng(0).permutation(len(gold)) if i not in errors]
    chosen = (errors + drawn)[: 2 * ROWS]
    shown = [Explanation(predictions[i], labels, sizes) for i in chosen]

    summary = ""
    if known.any():
        summary += confusions(predicted[known], gold[known], (*labels, NON_ENTAILMENT))
    if predictions[0].rankings and model.schema.shape.choices < 2:  # a choice's letter is no class
        summary += telling_words(predictions, labels)
    order = f"{len(chosen) - len(errors)} rows drawn at random."
    if errors:
        order = (
            f"The {len(errors)} most confident of {len(wrong):,} errors come first, then {order}"
        )
    summary += f"<h2>Rows</h2><p>{order}</p>"
    return page(f"{title}: {len(gold):,} test rows", shown, summary)


def confusions(predicted: np.ndarray, gold: np.ndarray, names: Sequence[str]) -> str:
    classes = np.union1d(predicted, gold)
    columns = classes if len(classes) <= WIDEST else classes[:0]
    rows = [["gold", *(names[c] for c in columns), "rows", "F1"]]
    for c in classes:
        counts = [np.sum((gold == c) & (predicted == other)) for other in columns]
        counts.append(np.sum(gold == c))
        f1 = metrics.f1(predicted == c, gold == c)
        rows.append([names[c], *(f"{count:,}" for count in counts), f"{f1:.3f}"])
    lines = []
    for i, (name, *cells) in enumerate(rows):
        tag = "td" if i else "th"
        rest = "".join(f"<{tag}>{safe(cell)}</{tag}>" for cell in cells)
        lines.append(f"<tr><th>{safe(name)}</th>{rest}</tr>")
    table = f'<div class="scroll"><table>{"".join(lines)}</table></div>'
    return f"<h2>What each gold class was taken for</h2>{table}"


def telling_words(predictions: list[Prediction], labels: Sequence[str]) -> str:
    """By the effect where a ranking has one, since a shortcut is a word that people do not mark."""
    found: list[dict[str, list[float]]] = [defaultdict(list) for _ in labels]
    for p in predictions:
        values = p.ranking.scores if p.ranking.effects is None else p.ranking.effects
        read = np.where(np.isfinite(p.ranking.scores), values, -np.inf)
        words = [word[0] for text in p.row.example.words for word in text]
        in_row = defaultdict(list)  # a word counts once in a row
        for word, value in zip(words, p.row.untruncated(read, -np.inf), strict=True):
            if value > -np.inf:
                in_row[word.lower().strip(string.punctuation) or word].append(value)
        for word, each in in_row.items():
            found[p.label][word].append(sum(each) / len(each))

    lines = []
    for label, by_word in zip(labels, found, strict=True):
        means = {word: np.mean(xs) for word, xs in by_word.items() if len(xs) >= LEAST_COUNT}
        top = sorted(means, key=lambda word: -means[word])[:WORDS]
        if predictions[0].ranking.effects is not None:
            top = [word for word in top if means[word] > 0]
        listed = [
            f"{safe(w)}&nbsp;<small>{means[w]:.2f}&nbsp;×{len(by_word[w])}</small>" for w in top
        ]
        lines.append(f"<p><b>{safe(label)}</b> {', '.join(listed) or 'too few rows'}</p>")
    return (
        "<h2>The words that speak most for each class</h2><p><small>A word's mean score in the "
        f"rows given that class, and their number, which is at least {LEAST_COUNT}.</small></p>"
        + "".join(lines)
    )
