"""Run a model over examples, and score its rationales beside a random ranking's.

Shapes: N examples, C classes, W words of one example.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import metrics
from aimle import top_k_percent
from batches import Batch, Row, collate, within_budget
from refer import REFER
from settings import autocast


def classify(model: REFER, batch: Batch, keep: Tensor | None = None) -> list[ndarray]:
    return list(model.task(batch, keep).softmax(-1).cpu().double().numpy())


def unpad(batch: Batch, values: Tensor) -> list[ndarray]:
    return [row[real] for row, real in zip(values.cpu().numpy(), batch.words.cpu().numpy(), strict=True)]


def random_scores(row: Row) -> Tensor:
    """Standard normal, and seeded by the text: the control is the same in any batch, order or run."""
    seed = zlib.crc32("\n".join(row.example.texts).encode())
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(len(row.gold), np.float32))


class Ranking:
    """A score for each word, and what the task model makes of the top k%. Each list has an array an example."""

    def __init__(self) -> None:
        self.scores: list[ndarray] = []  # (W,)
        self.selected: dict[int, list[ndarray]] = {}  # by k: (W,) bool
        self.on_rationale: dict[int, list[ndarray]] = {}  # by k: (C,) probabilities
        self.on_rest: dict[int, list[ndarray]] = {}

    def add(self, model: REFER, batch: Batch, scores: Tensor, ks: Sequence[int]) -> None:
        self.scores += unpad(batch, scores)
        previous = None
        for k in ks:
            r = top_k_percent(scores, batch.words, k)
            if previous is None or not r.equal(previous):  # in a short text, 1% and 5% are the same word
                on_rationale, on_rest, previous = classify(model, batch, r), classify(model, batch, 1 - r), r
            self.selected.setdefault(k, []).extend(unpad(batch, r.bool()))
            self.on_rationale.setdefault(k, []).extend(on_rationale)
            self.on_rest.setdefault(k, []).extend(on_rest)

    def lists(self) -> list[list[ndarray]]:
        return [self.scores, *self.selected.values(), *self.on_rationale.values(), *self.on_rest.values()]


@dataclass
class Predictions:
    probabilities: ndarray  # (N, C), on the whole input
    extractor: Ranking
    random: Ranking


@torch.no_grad()
def predict(model: REFER, rows: Sequence[Row], ks: Sequence[int]) -> Predictions:
    """Classify each row whole, then cut at each k by the extractor's ranking and by a random one."""
    settings = model.eval().settings
    order = np.argsort([row.tokens.shape[1] for row in rows], kind="stable")
    parts = list(within_budget([rows[i] for i in order], settings.batch_tokens))
    whole: list[ndarray] = []
    extractor, random = Ranking(), Ranking()
    with autocast(settings):
        for part in tqdm(parts, "evaluating", unit="batch", leave=False, disable=None):
            batch = collate(part, settings.device)
            noise = pad_sequence([random_scores(row) for row in part], batch_first=True)
            whole += classify(model, batch)
            extractor.add(model, batch, model.extractor(batch), ks)
            random.add(model, batch, noise.to(settings.device), ks)

    place = order.argsort()  # where each row went when sorted by length
    for values in (whole, *extractor.lists(), *random.lists()):
        values[:] = [values[i] for i in place]
    return Predictions(np.array(whole), extractor, random)


def score(rows: Sequence[Row], predictions: Predictions, run_ks: Sequence[int]) -> dict[str, Any]:
    """Every figure that the predictions allow, as metrics.json has them under "test"."""
    whole = predictions.probabilities
    labels = np.array([row.example.label for row in rows])
    return {
        "rows": len(rows),
        "accuracy": metrics.accuracy(whole.argmax(1), labels),
        "macro_f1": metrics.macro_f1(whole.argmax(1), labels),
        **score_ranking(rows, whole, predictions.extractor, run_ks),
        "random": score_ranking(rows, whole, predictions.random, run_ks),
    }


def score_ranking(rows: Sequence[Row], whole: ndarray, ranking: Ranking, run_ks: Sequence[int]) -> dict[str, Any]:
    by_k = {
        k: {
            "comp": metrics.comprehensiveness(whole, np.array(ranking.on_rest[k])),
            "suff": metrics.sufficiency(whole, np.array(ranking.on_rationale[k])),
        }
        for k in sorted(ranking.selected)
    }
    ours, paper = {}, {}
    for name in ("comp", "suff"):
        if set(metrics.AOPC_KS) <= set(by_k):
            ours[name] = metrics.aopc([by_k[k][name] for k in metrics.AOPC_KS])
        if metrics.PAPER_K in by_k:
            paper[name] = metrics.paper_aopc([by_k[metrics.PAPER_K][name]])

    marked = [i for i, row in enumerate(rows) if row.gold.any()]  # the others have nothing to agree with
    if marked:
        gold, scores = [rows[i].gold for i in marked], [ranking.scores[i] for i in marked]
        gold_spans = [metrics.spans(rows[i].gold, rows[i].lengths) for i in marked]
        for k, figures in by_k.items():
            selected = [ranking.selected[k][i] for i in marked]
            selected_spans = [metrics.spans(ranking.selected[k][i], rows[i].lengths) for i in marked]
            figures["token_f1"] = metrics.token_f1(selected, gold)
            figures["token_f1_micro"] = metrics.token_f1_micro(selected, gold)
            figures["iou_f1"] = metrics.iou_f1(selected_spans, gold_spans)
        for name in ("token_f1", "token_f1_micro", "iou_f1"):
            ours[name] = float(np.mean([by_k[k][name] for k in run_ks]))
        ours["auprc"] = metrics.auprc(scores, gold)

        # Each piece takes its word's value. A special token's word is -1, so it takes the appended one.
        words = [rows[i].tokens[2] for i in marked]
        token_scores = [np.append(s, -np.inf)[w] for s, w in zip(scores, words, strict=True)]
        token_gold = [np.append(g, False)[w] for g, w in zip(gold, words, strict=True)]
        paper["token_f1"] = metrics.paper_token_f1(token_scores, token_gold)
        paper["auprc"] = metrics.auprc(token_scores, token_gold)
    return ours | {"by_k": {str(k): figures for k, figures in by_k.items()}, "paper": paper}
