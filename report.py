"""What a run prints at its end: a table of figures, and a few highlighted examples."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

import metrics
from batches import Row
from evaluate import Predictions

SHOWN = 100  # words of a long text


def table(title: str, test: dict[str, Any], ks: Sequence[int]) -> str:
    """The test figures, each rationale figure beside a random ranking's."""
    at = "k = " + ", ".join(map(str, ks))
    lines = [
        ("accuracy", "accuracy"),
        ("macro F1", "macro_f1"),
        ("comprehensiveness, AOPC", "comp"),
        *((f"comprehensiveness, k = {k}", f"by_k.{k}.comp") for k in ks),
        ("sufficiency, AOPC (lower is better)", "suff"),
        *((f"sufficiency, k = {k}", f"by_k.{k}.suff") for k in ks),
        (f"token F1, {at}", "token_f1"),
        (f"IOU F1, {at}", "iou_f1"),
        ("AUPRC", "auprc"),
        ("token F1, the paper's convention", "paper.token_f1"),
        ("AUPRC, the paper's convention", "paper.auprc"),
    ]

    def cell(figures: Any, path: str) -> str:
        for key in path.split("."):
            figures = figures.get(key, {})
        return "" if figures == {} else f"{figures:.3f}"

    rows = [(f"{title}, {test['rows']:,} test rows", "REFER", "random")]
    rows += [(name, cell(test, path), cell(test["random"], path)) for name, path in lines if cell(test, path)]
    width = max(len(name) for name, _, _ in rows)
    return "\n".join(f"{name:{width}} {ours:>8} {random:>8}".rstrip() for name, ours, random in rows)


def highlight(row: Row, mask: ndarray) -> str:
    """The row's texts with the masked words in [brackets]."""
    texts = [text.split()[:n] for text, n in zip(row.example.texts, row.lengths, strict=True)]
    words = [word if word.isprintable() else ascii(word)[1:-1] for text in texts for word in text]  # no escape codes
    for span in metrics.spans(mask, row.lengths):
        words[span[0]] = "[" + words[span[0]]
        words[span[-1]] += "]"
    if len(texts) == 2:
        words.insert(row.lengths[0], "|")
    return " ".join(words[:SHOWN]) + " ..." * (len(words) > SHOWN)


def examples(rows: Sequence[Row], predictions: Predictions, labels: Sequence[str], k: int, count: int = 3) -> str:
    """Evenly spaced rows, not the best ones."""
    lines = []
    for i in range(0, len(rows), max(1, len(rows) // count))[:count]:
        row, p = rows[i], predictions.probabilities[i]
        lines += ["", f"{labels[p.argmax()]} (p = {p.max():.2f}; gold: {labels[row.example.label]})"]
        lines.append(f"  {f'top {k}%':8} {highlight(row, predictions.extractor.selected[k][i])}")
        if row.gold.any():
            lines.append(f"  {'gold':8} {highlight(row, row.gold)}")
    return "\n".join(lines)
