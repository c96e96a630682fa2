"""Metrics for the task, for faithfulness, for plausibility and for sentences. Needs only numpy.

Ours follow ERASER (DeYoung et al. 2020) and count words. The functions named `paper_*` follow the
REFER paper's tables, which count word pieces and special tokens. docs/metrics.md compares them.

Shapes: N examples, C classes, W words (or tokens) of one example.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

AOPC_KS = (1, 5, 10, 20, 50)  # in %. A figure's mean over these k is its AOPC, "area over the perturbation curve"
PAPER_K = 50


def ratio(a: float | np.number, b: float | np.number) -> float:
    return float(a / b) if b else 0.0


def f1(predicted: ndarray, gold: ndarray) -> float:
    """F1 of two boolean arrays."""
    return ratio(2 * np.count_nonzero(predicted & gold), np.count_nonzero(predicted) + np.count_nonzero(gold))


def accuracy(predicted: ndarray, gold: ndarray) -> float:
    return float(np.mean(predicted == gold))


def macro_f1(predicted: ndarray, gold: ndarray) -> float:
    """The mean F1 of the classes that either side holds."""
    return float(np.mean([f1(predicted == c, gold == c) for c in np.union1d(predicted, gold)]))


def consistency(right: ndarray, families: Sequence[str]) -> float:
    """The share of families, each an original and its edits, in which every answer is right."""
    return 1 - len({family for family, ok in zip(families, right, strict=True) if not ok}) / len(set(families))


# Faithfulness: does the model rely on the rationale?
def comprehensiveness(whole: ndarray, rest: ndarray) -> float:
    """p(x) - p(x without the rationale), of the class predicted on x. Both (N, C). Higher is better."""
    return float(np.take_along_axis(whole - rest, whole.argmax(1)[:, None], 1).mean())


def sufficiency(whole: ndarray, rationale: ndarray) -> float:
    """p(x) - p(the rationale alone): the same drop, on the other cut. Lower is better: the rationale was enough."""
    return comprehensiveness(whole, rationale)


# Plausibility: does the rationale agree with people's? Arguments hold one (W,) array an example.
def token_f1(selected: Sequence[ndarray], gold: Sequence[ndarray]) -> float:
    return float(np.mean([f1(s, g) for s, g in zip(selected, gold, strict=True)]))


def paper_token_f1(scores: Sequence[ndarray], gold: Sequence[ndarray]) -> float:
    """Selects where the score is positive, and gives the unselected class equal weight."""
    return float(np.mean([macro_f1(s > 0, g) for s, g in zip(scores, gold, strict=True)]))


def auprc(scores: Sequence[ndarray], gold: Sequence[ndarray]) -> float:
    """The mean area under each example's precision-recall curve, by trapezoids. Each needs a gold word."""
    areas = []
    for s, g in zip(scores, gold, strict=True):
        order = np.argsort(-s)
        ends = np.flatnonzero(np.append(s[order][1:] != s[order][:-1], True))  # tied scores enter together
        hits = g[order].cumsum()[ends]
        precision, recall = np.append(1, hits / (ends + 1)), np.append(0, hits / hits[-1])
        areas.append(np.diff(recall) @ (precision[1:] + precision[:-1]) / 2)
    return float(np.mean(areas))


def spans(mask: ndarray, lengths: Sequence[int] = ()) -> list[range]:
    """The runs of True in a mask. Given its texts' lengths, no run crosses from one into the next."""
    starts = {sum(lengths[:i]) for i in range(len(lengths))}
    runs: list[range] = []
    for i in np.flatnonzero(mask).tolist():
        continues = runs and runs[-1].stop == i and i not in starts
        runs.append(range(runs.pop().start if continues else i, i + 1))
    return runs


def iou_f1(selected: Sequence[list[range]], gold: Sequence[list[range]]) -> float:
    """F1 of mean precision and recall over spans. A hit has an IOU (overlap / union) of 0.5 with a gold span."""

    def iou(a: range, b: range) -> float:
        shared = max(0, min(a.stop, b.stop) - max(a.start, b.start))
        return shared / (len(a) + len(b) - shared)

    precisions, recalls = [], []
    for ours, theirs in zip(selected, gold, strict=True):
        hits = sum(any(iou(a, b) >= 0.5 for b in theirs) for a in ours)
        precisions.append(ratio(hits, len(ours)))
        recalls.append(ratio(hits, len(theirs)))
    precision, recall = np.mean(precisions), np.mean(recalls)
    return ratio(2 * precision * recall, precision + recall)


# Explanations in words
def bleu_tokens(text: str) -> list[str]:
    """In lower case, with punctuation and the ends of "isn't" and "it's" split off, as in the Penn Treebank."""
    return re.findall(r"\w+(?=n't)|n't|'\w+|\w+(?:[-/]\w+)*|[^\w\s]", text.lower())


def bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Corpus BLEU-4 (Papineni et al. 2002), from 0 to 100, with no smoothing."""

    def grams(tokens: list[str]) -> Counter[tuple[str, ...]]:
        return Counter(tuple(tokens[i : i + n]) for n in range(1, 5) for i in range(len(tokens) - n + 1))

    hits, totals, wanted = [0] * 4, [0] * 4, 0  # matched and all n-grams, by n; the closest references' length
    for text, versions in zip(texts, references, strict=True):
        ours, theirs = bleu_tokens(text), [bleu_tokens(version) for version in versions]
        wanted += min((abs(len(version) - len(ours)), len(version)) for version in theirs)[1]
        allowed = [grams(version) for version in theirs]
        for gram, count in grams(ours).items():
            hits[len(gram) - 1] += min(count, max(counts[gram] for counts in allowed))
            totals[len(gram) - 1] += count
    if not all(hits):
        return 0.0
    return 100 * math.exp(min(0, 1 - wanted / totals[0]) + float(np.log(np.divide(hits, totals)).mean()))


def copy_rate(texts: Sequence[str], sources: Sequence[str]) -> float:
    """The share of texts that are their source again, but for letter case and punctuation."""
    words = [[re.findall(r"\w+", text.lower()) for text in pair] for pair in zip(texts, sources, strict=True)]
    return float(np.mean([a == b for a, b in words]))


def nrg(comp: ndarray, suff: ndarray, token_f1: ndarray, auprc: ndarray, task: ndarray) -> dict[str, ndarray]:
    """Normalised relative gain, to compare methods. Each argument has a figure for each, scaled from 0 (worst) to 1."""

    def gain(column: ndarray) -> ndarray:
        spread = column.max() - column.min()
        return (column - column.min()) / spread if spread else np.ones(len(column))  # all tied for best

    parts = {"fnrg": (gain(comp) + gain(-suff)) / 2, "pnrg": (gain(token_f1) + gain(auprc)) / 2, "tnrg": gain(task)}
    return parts | {"cnrg": np.mean(list(parts.values()), axis=0)}
