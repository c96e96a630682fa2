"""Metrics for the task, for faithfulness, for plausibility and for sentences. Needs only numpy.

Ours follow ERASER (DeYoung et al. 2020) and count words. `paper_token_f1` follows the REFER
paper's tables, which count word pieces and special tokens. docs/metrics.md compares the two.

Shapes: N examples, C classes, W words (or tokens) of one example.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy import ndarray

# In percent. A figure's mean over these k is its AOPC, the "area over the perturbation curve".
AOPC_KS = (1, 5, 10, 20, 50)
PAPER_K = 50  # the one k of the REFER paper's own rows

type Each = Sequence[ndarray]  # one (W,) array for each example


def ratio(a: float | np.number, b: float | np.number) -> float:
    return float(a / b) if b else 0.0


def mean(values: Iterable) -> float:
    return float(np.mean(list(values)))


def f1(predicted: ndarray, gold: ndarray) -> float:
    """F1 of two boolean arrays."""
    hits = np.count_nonzero(predicted & gold)
    return ratio(2 * hits, np.count_nonzero(predicted) + np.count_nonzero(gold))


# The task -----------------------------------------------------------------------------------------


def accuracy(predicted: ndarray, gold: ndarray) -> float:
    return mean(predicted == gold)


def macro_f1(predicted: ndarray, gold: ndarray) -> float:
    """The mean F1 of the classes that either side holds."""
    return mean(f1(predicted == c, gold == c) for c in np.union1d(predicted, gold))


def consistency(right: ndarray, families: Sequence[str]) -> float:
    """The share of families, each an original and its edits, in which every answer is right."""
    failed = set(np.array(families)[~right])
    return 1 - len(failed) / len(set(families))


# Faithfulness: does the model rely on the rationale? ----------------------------------------------


def comprehensiveness(whole: ndarray, rest: ndarray) -> float:
    """p(x) - p(x without the rationale), of the class predicted on x. Higher is better.

    Both are probabilities, (N, C).
    """
    predicted = whole.argmax(1, keepdims=True)
    return float(np.take_along_axis(whole - rest, predicted, 1).mean())


def sufficiency(whole: ndarray, rationale: ndarray) -> float:
    """p(x) - p(the rationale alone): the same fall, on the other cut. Lower is better."""
    return comprehensiveness(whole, rationale)


# Plausibility: does the rationale agree with people's? --------------------------------------------


def token_f1(selected: Each, gold: Each) -> float:
    return mean(map(f1, selected, gold, strict=True))


def paper_token_f1(scores: Each, gold: Each) -> float:
    """Selects where the score is positive, and gives the unselected class equal weight."""
    selected = [each > 0 for each in scores]
    return mean(map(macro_f1, selected, gold, strict=True))


def auprc(scores: Each, gold: Each) -> float:
    """The mean area under each example's precision-recall curve. Each needs a gold word."""

    def area(scores: ndarray, gold: ndarray) -> float:
        order = np.argsort(-scores)
        ranked = scores[order]
        ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))  # ties enter together
        hits = gold[order].cumsum()[ends]
        precision = np.append(1, hits / (ends + 1))
        recall = np.append(0, hits / hits[-1])
        return np.diff(recall) @ (precision[1:] + precision[:-1]) / 2  # by trapezoids

    return mean(map(area, scores, gold, strict=True))


def spans(mask: ndarray, lengths: Sequence[int] = ()) -> list[range]:
    """The runs of True in a mask. Given its texts' lengths, no run crosses into the next text."""
    text_starts = set(accumulate(lengths))
    runs: list[range] = []
    for i in np.flatnonzero(mask).tolist():
        continues = runs and runs[-1].stop == i and i not in text_starts
        start = runs.pop().start if continues else i
        runs.append(range(start, i + 1))
    return runs


def iou_f1(selected: Sequence[list[range]], gold: Sequence[list[range]]) -> float:
    """F1 of the mean precision and the mean recall over spans.

    A span is a hit if its intersection over union (IOU) with a gold span is at least 0.5.
    """

    def iou(a: range, b: range) -> float:
        shared = max(0, min(a.stop, b.stop) - max(a.start, b.start))
        return shared / (len(a) + len(b) - shared)

    precisions = []
    recalls = []
    for ours, theirs in zip(selected, gold, strict=True):
        hits = sum(any(iou(a, b) >= 0.5 for b in theirs) for a in ours)
        precisions.append(ratio(hits, len(ours)))
        recalls.append(ratio(hits, len(theirs)))
    precision = mean(precisions)
    recall = mean(recalls)
    return ratio(2 * precision * recall, precision + recall)


# Explanations in words ----------------------------------------------------------------------------


def bleu_tokens(text: str) -> list[str]:
    """In lower case, with punctuation and the ends of "isn't" and "it's" split off."""
    return re.findall(r"\w+(?=n't)|n't|'\w+|\w+(?:[-/]\w+)*|[^\w\s]", text.lower())


def bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Corpus BLEU-4 (Papineni et al. 2002), from 0 to 100, with no smoothing."""

    def grams(tokens: list[str], n: int) -> Counter:
        return Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1))

    hits = np.zeros(4)  # matched n-grams, for n from 1 to 4
    totals = np.zeros(4)
    wanted = 0  # the length of the references that are closest in length
    for text, versions in zip(texts, references, strict=True):
        ours = bleu_tokens(text)
        theirs = sorted(map(bleu_tokens, versions), key=len)
        wanted += min(map(len, theirs), key=lambda length: abs(length - len(ours)))
        for i in range(4):
            allowed: Counter = Counter()  # an n-gram counts as often as any one reference has it
            for version in theirs:
                allowed |= grams(version, i + 1)
            found = grams(ours, i + 1)
            hits[i] += (found & allowed).total()
            totals[i] += found.total()
    if not hits.all():
        return 0.0
    brevity = min(0, 1 - wanted / totals[0])
    return 100 * math.exp(brevity + np.log(hits / totals).mean())


def copy_rate(texts: Sequence[str], sources: Sequence[str]) -> float:
    """The share of texts that are their source again, but for letter case and punctuation."""
    words = re.compile(r"\w+").findall
    return mean(words(a.lower()) == words(b.lower()) for a, b in zip(texts, sources, strict=True))


# Comparing methods --------------------------------------------------------------------------------


def nrg(
    comp: ndarray, suff: ndarray, token_f1: ndarray, auprc: ndarray, task: ndarray
) -> dict[str, ndarray]:
    """Normalised relative gain. Each argument has one figure for each method.

    Returns the gains in faithfulness, in plausibility and on the task, and their composite.
    """

    def gain(column: ndarray) -> ndarray:
        """From 0 for the worst to 1 for the best."""
        spread = np.ptp(column)
        return (column - column.min()) / spread if spread else np.ones(len(column))

    gains = {
        "fnrg": (gain(comp) + gain(-suff)) / 2,
        "pnrg": (gain(token_f1) + gain(auprc)) / 2,
        "tnrg": gain(task),
    }
    return gains | {"cnrg": np.mean(list(gains.values()), axis=0)}
