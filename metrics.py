"""Metrics for the task, for faithfulness and for plausibility. Needs only numpy.

Ours follow ERASER (DeYoung et al. 2020) and count words. The functions named `paper_*` follow the
REFER paper's tables, which count word pieces and special tokens. docs/metrics.md compares them.

Shapes: N examples, C classes, W words (or tokens) of one example.
"""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

AOPC_KS = (1, 5, 10, 20, 50)  # comprehensiveness and sufficiency are means over these k, in %
PAPER_K = 50


def ratio(a: float | np.number, b: float | np.number) -> float:
    return float(a / b) if b else 0.0


def harmonic_mean(precision: float, recall: float) -> float:
    return ratio(2 * precision * recall, precision + recall)


def f1(predicted: ndarray, gold: ndarray) -> float:
    """F1 of two boolean arrays."""
    return ratio(2 * np.count_nonzero(predicted & gold), np.count_nonzero(predicted) + np.count_nonzero(gold))


# The task --------------------------------------------------------------------------------------


def accuracy(predicted: ndarray, gold: ndarray) -> float:
    return float(np.mean(predicted == gold))


def macro_f1(predicted: ndarray, gold: ndarray) -> float:
    """The mean F1 of the classes that either side holds."""
    return float(np.mean([f1(predicted == c, gold == c) for c in np.union1d(predicted, gold)]))


# Faithfulness: does the model rely on the rationale? -------------------------------------------


def confidence_drop(whole: ndarray, cut: ndarray) -> float:
    """How far the probability of the class predicted on the whole input falls on a cut one. Both (N, C)."""
    return float(np.take_along_axis(whole - cut, whole.argmax(1)[:, None], 1).mean())


def comprehensiveness(whole: ndarray, rest: ndarray) -> float:
    """p(x) - p(x without the rationale). Higher is better: the rationale was needed."""
    return confidence_drop(whole, rest)


def sufficiency(whole: ndarray, rationale: ndarray) -> float:
    """p(x) - p(the rationale alone). Lower is better: the rationale was enough."""
    return confidence_drop(whole, rationale)


def aopc(by_k: Sequence[float]) -> float:
    """Area over the perturbation curve: the mean over k."""
    return sum(by_k) / len(by_k)


def paper_aopc(by_k: Sequence[float]) -> float:
    """The paper divides by one more than the number of k, which halves the figure for a single k."""
    return sum(by_k) / (len(by_k) + 1)


# Plausibility: does the rationale agree with people's? Arguments hold one (W,) array an example.


def token_f1(selected: Sequence[ndarray], gold: Sequence[ndarray]) -> float:
    return float(np.mean([f1(s, g) for s, g in zip(selected, gold, strict=True)]))


def token_f1_micro(selected: Sequence[ndarray], gold: Sequence[ndarray]) -> float:
    return f1(np.concatenate(selected), np.concatenate(gold))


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
    """F1 of mean precision and mean recall over spans. One is a hit if it has an IOU of 0.5 with a gold span."""

    def iou(a: range, b: range) -> float:
        shared = max(0, min(a.stop, b.stop) - max(a.start, b.start))
        return shared / (len(a) + len(b) - shared)

    precisions, recalls = [], []
    for ours, theirs in zip(selected, gold, strict=True):
        hits = sum(any(iou(a, b) >= 0.5 for b in theirs) for a in ours)
        precisions.append(ratio(hits, len(ours)))
        recalls.append(ratio(hits, len(theirs)))
    return harmonic_mean(float(np.mean(precisions)), float(np.mean(recalls)))


# Comparing methods -----------------------------------------------------------------------------


def nrg(comp: ndarray, suff: ndarray, token_f1: ndarray, auprc: ndarray, task: ndarray) -> dict[str, ndarray]:
    """Normalised relative gain. Each argument holds one figure a method, and is scaled from 0 (worst) to 1."""

    def gain(column: ndarray) -> ndarray:
        spread = column.max() - column.min()
        return (column - column.min()) / spread if spread else np.ones(len(column))  # all tied for best

    parts = {"fnrg": (gain(comp) + gain(-suff)) / 2, "pnrg": (gain(token_f1) + gain(auprc)) / 2, "tnrg": gain(task)}
    return parts | {"cnrg": np.mean(list(parts.values()), axis=0)}
