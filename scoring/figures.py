"""Predictions to the figures of metrics.json. metrics.py has the definitions."""

import math
from itertools import compress, repeat
from typing import Any

import numpy as np
from numpy import ndarray

import metrics
from formats import NO_LABEL, NON_ENTAILMENT, Row
from method import Method
from metrics import Each
from scoring.predictions import Prediction, Ranking
from settings import AUTO

HATEXPLAIN_TOP = 5  # tokens in a rationale, for that data set's authors

type Figures = dict[str, Any]


def answers(gold: ndarray, probabilities: ndarray) -> ndarray:
    """The predicted labels. Where gold has "non-entailment", numbered C, they fold to match."""
    predicted = probabilities.argmax(1)
    C = probabilities.shape[1]
    two_way = np.isin(gold, (0, C)) & (gold == C).any()
    return np.where(two_way & (predicted > 0), C, predicted)


def labels_of(predictions: list[Prediction]) -> tuple[ndarray, ndarray]:
    """The predicted ones and the gold ones."""
    gold = np.array([p.row.example.label for p in predictions])
    return answers(gold, np.array([p.probabilities for p in predictions])), gold


def score(model: Method, predictions: list[Prediction], dataset: str = "") -> Figures:
    """`overall`, and the explanations' figures again for the right and the wrong answers."""
    figures = overall(predictions, model)
    if dataset == "hatexplain" and "auprc" in figures:
        figures["hatexplain"] = as_hatexplain_does([p for p in predictions if p.row.gold.any()])
    predicted, gold = labels_of(predictions)
    right = predicted == gold
    wrong = ~right & (gold != NO_LABEL)
    for name, chosen in (("right", right), ("wrong", wrong)):
        if part := list(compress(predictions, chosen)):
            figures[name] = {"rows": len(part)} | score_explanations(part, model.settings.k)
    return figures


def overall(predictions: list[Prediction], model: Method) -> Figures:
    """Every figure that the predictions allow."""
    figures: Figures = {"rows": len(predictions)}
    labelled = [p for p in predictions if p.row.example.label != NO_LABEL]
    if len(labelled) < len(predictions):  # as a --classifier allows
        figures["labelled_rows"] = len(labelled)
    if labelled:
        figures |= score_answers(labelled, model)
    return figures | score_explanations(predictions, model.settings.k)


def score_answers(predictions: list[Prediction], model: Method) -> Figures:
    predicted, gold = labels_of(predictions)
    right = predicted == gold
    figures: Figures = {
        "accuracy": metrics.accuracy(predicted, gold),
        "macro_f1": metrics.macro_f1(predicted, gold),
    }

    names = (*model.schema.labels, NON_ENTAILMENT)
    subsets = [p.row.example.subset for p in predictions]
    for subset in sorted(set(subsets) - {""}):
        here = np.array(subsets) == subset
        figures.setdefault("by_subset", {})[subset] = {
            "accuracy": metrics.mean(right[here]),
            "by_label": {
                names[i]: metrics.mean(right[here & (gold == i)]) for i in np.unique(gold[here])
            },
        }
    families = [p.row.example.family for p in predictions]
    if all(families):
        figures["consistency"] = metrics.consistency(right, families)
    return figures


def score_explanations(predictions: list[Prediction], ks: tuple[int, ...]) -> Figures:
    first = predictions[0]
    rows = [p.row for p in predictions]
    figures = score_sentences(predictions) if first.sentence else {}
    if first.rankings:
        figures |= score_ranking(rows, [p.ranking for p in predictions], ks)
    if "auto" in figures:
        figures["auto"] |= sizes_and_labels(predictions)
    if "random" in first.rankings:
        figures["random"] = score_ranking(rows, [p.rankings["random"] for p in predictions], ks)
    return figures


def sizes_and_labels(predictions: list[Prediction]) -> Figures:
    """Of --k auto: the share of the words, and of the rows whose rationale keeps the label."""
    masks = [p.row.untruncated(p.ranking.selected[AUTO], False) for p in predictions]
    same = [p.ranking.cut[AUTO][1].argmax() == p.label for p in predictions]
    return {"size": metrics.mean(map(np.mean, masks)), "same_label": metrics.mean(same)}


def faithfulness(whole: ndarray, on_r: ndarray, on_rest: ndarray) -> Figures:
    return {
        "comp": metrics.comprehensiveness(whole, on_rest),
        "suff": metrics.sufficiency(whole, on_r),
    }


def score_ranking(rows: list[Row], rankings: list[Ranking], run_ks: tuple[int, ...]) -> Figures:
    ours: Figures = {}
    paper: Figures = {}  # as the paper's tables count: see docs/metrics.md
    by_k: dict[Any, Figures] = {k: {} for k in rankings[0].selected}

    cuts = rankings[0].cut.keys()
    for k in cuts:
        by_k[k] = faithfulness(*np.stack([ranking.cut[k] for ranking in rankings], 1))
    for name in ("comp", "suff"):
        if cuts >= set(metrics.AOPC_KS):
            ours[name] = metrics.mean(by_k[k][name] for k in metrics.AOPC_KS)
        if metrics.PAPER_K in cuts:  # the paper divides by one more than the number of k
            paper[name] = by_k[metrics.PAPER_K][name] / 2
    if gaps := [ranking.gap for ranking in rankings if ranking.gap]:
        ours["completeness_gap"] = metrics.ratio(*np.abs(gaps).sum(0))

    # A row with no highlight has nothing to agree with.
    marked = [any(map(any, row.example.highlight or ())) for row in rows]
    rows = list(compress(rows, marked))
    rankings = list(compress(rankings, marked))
    if rows:
        ours["highlighted_rows"] = len(rows)
        for k, figures in agreement(rows, rankings).items():
            by_k[k] |= figures
        for name in ("token_f1", "token_f1_micro", "iou_f1"):
            ours[name] = metrics.mean(by_k[k][name] for k in run_ks)
        scores, gold = by_word(rows, rankings)
        ours["auprc"] = metrics.auprc(scores, gold)

        scores, gold = by_token(rows, scores, gold)
        if gold:
            paper["token_f1"] = metrics.paper_token_f1(scores, gold)
            paper["auprc"] = metrics.auprc(scores, gold)
    if AUTO in by_k:
        ours["auto"] = by_k.pop(AUTO)
    return ours | {"by_k": {str(k): by_k[k] for k in by_k}, "paper": paper}


def whole_highlight(row: Row) -> ndarray:
    """Over its whole texts: a gold word that was truncated away is one that the ranking missed."""
    return np.frombuffer(b"".join(row.example.highlight or ()), bool)


def agreement(rows: list[Row], rankings: list[Ranking]) -> dict[Any, Figures]:
    """Of the rationales with people's highlights, at each size."""
    gold = list(map(whole_highlight, rows))
    lengths = [list(map(len, row.example.highlight or ())) for row in rows]
    gold_spans = list(map(metrics.spans, gold, lengths))
    by_k = {}
    for k in rankings[0].selected:
        pairs = zip(rows, rankings, strict=True)
        selected = [row.untruncated(ranking.selected[k], False) for row, ranking in pairs]
        selected_spans = list(map(metrics.spans, selected, lengths))
        by_k[k] = {
            "token_f1": metrics.token_f1(selected, gold),
            "token_f1_micro": metrics.f1(np.concat(selected), np.concat(gold)),
            "iou_f1": metrics.iou_f1(selected_spans, gold_spans),
        }
    return by_k


def by_word(rows: list[Row], rankings: list[Ranking]) -> tuple[Each, Each]:
    """Each row's scores, and its highlight."""
    pairs = zip(rows, rankings, strict=True)
    scores = [row.untruncated(ranking.scores, -np.inf) for row, ranking in pairs]
    return scores, list(map(whole_highlight, rows))


def by_token(rows: list[Row], scores: Each, gold: Each) -> tuple[Each, Each]:
    """From `by_word`'s: each piece takes its word's values, and special tokens rank last."""

    def to_tokens(row: Row, values: ndarray, special: float) -> ndarray:
        """A word that was truncated away counts as one piece."""
        read = row.untruncated(np.ones_like(row.gold), False)
        word = row.tokens["word"][: row.widths[0]]  # in multiple choice, of the first sequence
        return np.concat([np.where(word < 0, special, values[read][word]), values[~read]])

    scores = list(map(to_tokens, rows, scores, repeat(-np.inf)))
    gold = list(map(to_tokens, rows, gold, repeat(False)))
    kept = [marks.any() for marks in gold]  # a highlighted word may have no piece
    return list(compress(scores, kept)), list(compress(gold, kept))


def as_hatexplain_does(predictions: list[Prediction]) -> Figures:
    """Its authors count the model's tokens, take the top five, and make each a span of its own."""
    rows = [p.row for p in predictions]
    scores, gold = by_token(rows, *by_word(rows, [p.ranking for p in predictions]))
    places = [np.argsort(-each, stable=True).argsort() for each in scores]
    selected = [place < HATEXPLAIN_TOP for place in places]
    singles = [[range(i, i + 1) for i in np.flatnonzero(mask)] for mask in selected]
    return {
        "token_f1": metrics.token_f1(selected, gold),
        "iou_f1": metrics.iou_f1(singles, list(map(metrics.spans, gold))),
        "auprc": metrics.auprc(scores, gold),
    }


def score_sentences(predictions: list[Prediction]) -> Figures:
    said = [(p.sentence, p.row.example) for p in predictions if p.sentence]
    figures = {
        "copy_rate": metrics.copy_rate([s.text for s, _ in said], [e.texts[-1] for _, e in said]),
        "label_recovery": metrics.mean(
            p.sentence.recovered == p.label for p in predictions if p.sentence
        ),
    }
    sentences = [sentence for sentence, example in said if example.explanations]
    examples = [example for _, example in said if example.explanations]
    if not examples:
        return figures

    loss = sum(s.gold_loss for s in sentences) / sum(s.gold_tokens for s in sentences)
    references = [e.explanations[:2] for e in examples]  # the third person is kept to compare with
    figures["perplexity"] = math.exp(min(loss, 700))  # past that, a float overflows
    figures["bleu"] = metrics.bleu([s.text for s in sentences], references)
    figures["bleu_copy"] = metrics.bleu([e.texts[-1] for e in examples], references)
    if three := [e.explanations for e in examples if len(e.explanations) > 2]:
        figures["bleu_human"] = metrics.bleu([t[2] for t in three], [t[:2] for t in three])
    return figures
