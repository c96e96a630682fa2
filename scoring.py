"""Run a model over examples, and score its answers and rationales beside a random ranking's. C classes, W words."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import nn
from tqdm import tqdm

import metrics
import ranks
from aimle import top_k_percent
from baselines import CONTROLS, EXPLAINERS, IG_STEPS, Explainer, completeness_gap, integrated_gradients
from batches import Batch, Row, collate, within_budget
from files import UserError
from formats import NON_ENTAILMENT
from hardware import autocast, release_memory
from method import Method
from pte import PtE, Sentence
from refer import delete

OWN = "own"  # the ranking that a method makes itself
Explainers = dict[str, Explainer]


@dataclass
class Ranking:
    """A score for each of an example's words, and what the model makes of the top k%."""

    scores: ndarray  # (W,)
    selected: dict[int, ndarray]  # by k: (W,) bool
    cut: dict[int, ndarray]  # by k: (3, C) probabilities on x, on r, and on x \ r
    gap: list[float] | None  # of integrated gradients: see `completeness_gap`


@dataclass
class Prediction:
    row: Row
    probabilities: ndarray  # (C,)
    rankings: dict[str, Ranking]  # by explainer; the first is the one reported
    sentence: Sentence | None


def pick_explainers(model: Method, name: str | None = None, steps: int = IG_STEPS) -> Explainers:
    """The explainer of that name, or else the method's own, if it has one."""
    if name not in (None, *EXPLAINERS) or not 1 <= steps <= 4096:
        raise UserError(f"--explainer must be one of {', '.join(EXPLAINERS)}, and --steps from 1 to 4096")
    if name in ("ig", "gxi") and not isinstance(model.task, nn.Module):
        raise UserError(f"--explainer {name} needs a gradient, and none passes through a sentence; try loo")
    if name == "ig":
        return {name: lambda model, batch: integrated_gradients(model, batch, steps)}
    if name:
        return {name: EXPLAINERS[name]}
    return {} if model.writes else {OWN: lambda model, batch: model.scores(batch)}


def predict_batch(model: Method, batch: Batch, explainers: Explainers, cuts: Sequence[int]) -> list[Prediction]:
    seen = batch
    if model.reads_rationale:  # then that is all of x that there is to classify, or to explain after the fact
        own = model.scores(batch)
        seen = delete(batch, top_k_percent(own, batch.words, max(model.settings.k)))
    logits, sentences = model.answer(batch) if isinstance(model, PtE) else (model.task(seen), [None] * len(batch.rows))
    whole = logits.softmax(-1).cpu().double().numpy()
    predictions = [Prediction(row, p, {}, said) for row, p, said in zip(batch.rows, whole, sentences, strict=True)]

    for name, explainer in explainers.items():
        selects = name == OWN and model.reads_rationale
        scores = own if selects else explainer(model, seen)
        gaps = torch.stack(completeness_gap(model, seen, scores), 1).tolist() if name == "ig" else None
        selected, cut, previous = {}, {}, None
        for k in sorted({*cuts, *model.settings.k}):
            r = top_k_percent(scores, batch.words, k)
            selected[k] = r.bool().cpu().numpy()
            if k not in cuts:
                continue
            if previous is None or not r.equal(previous):  # in a short text, 1% and 5% are the same one word
                if selects:  # at this k it would read r and no more: without r, nothing
                    three = [model.task(batch, r)] * 2 + [model.task(batch, 0 * r)]
                else:  # a control stands in for the model's own selection, and an explainer picks within it
                    source = batch if name in CONTROLS else seen
                    three = [logits, model.task(source, r), model.task(source, 1 - r)]
            cut[k], previous = torch.stack(three, 1).softmax(-1).cpu().double().numpy(), r  # (B, 3, C)
        for i, (prediction, values) in enumerate(zip(predictions, scores.cpu().numpy(), strict=True)):
            n = len(prediction.row.gold)  # the rest is padding
            by_k = {k: x[i, :n] for k, x in selected.items()}, {k: x[i] for k, x in cut.items()}
            prediction.rankings[name] = Ranking(values[:n], *by_k, gaps[i] if gaps else None)
    return predictions


@torch.no_grad()
def predict(
    model: Method, rows: Sequence[Row], explainers: Explainers, cuts: Sequence[int] = (), done: Callable | None = None
) -> list[Prediction]:
    """Classify and explain each row, and classify it again cut at each k in `cuts`. `done` is told of the progress."""
    settings, predictions = model.eval().settings, []
    order = np.argsort([row.size for row in rows], kind="stable")[ranks.RANK :: ranks.WORLD].tolist()
    bar = tqdm(None, "evaluating", len(order), leave=False, disable=None if ranks.MAIN and not done else True)
    eager = torch.compiler.set_stance("force_eager") if settings.compile else nullcontext()
    with autocast(settings.device, settings.dtype), bar, eager:
        for n, part in enumerate(within_budget([rows[i] for i in order], settings.batch_tokens), 1):
            predictions += predict_batch(model, collate(part, settings.device), explainers, cuts)
            (done or bar.update)(len(part))
            release_memory(n)
    return [prediction for _, prediction in sorted(ranks.gather(list(zip(order, predictions, strict=True))))]


def test(model: Method, rows: Sequence[Row], explainers: Explainers, aopc: bool = True) -> list[Prediction]:
    """The predictions behind every figure: at the run's k, with `aopc` at the AOPC's too, and for a random ranking."""
    explainers = explainers | {"random": EXPLAINERS["random"]} if explainers else {}
    return predict(model, rows, explainers, sorted({*model.settings.k, *(metrics.AOPC_KS if aopc else ())}))


def answers(gold: ndarray, whole: ndarray) -> ndarray:
    """The predicted labels. Where gold has "non-entailment", numbered C, the argmax is folded to match."""
    predicted, C = whole.argmax(1), whole.shape[1]
    return np.where((gold == C).any() & np.isin(gold, (0, C)) & (predicted > 0), C, predicted)


def score(model: Method, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Every figure that the predictions allow, as metrics.json has them under "test"."""
    examples, ks = [p.row.example for p in predictions], model.settings.k
    gold = np.array([example.label for example in examples])
    predicted = answers(gold, np.array([p.probabilities for p in predictions]))
    right = predicted == gold
    figures: dict[str, Any] = {"rows": len(gold), "accuracy": metrics.accuracy(predicted, gold)}
    figures |= {"macro_f1": metrics.macro_f1(predicted, gold)} | score_explanations(predictions, ks)
    for name, chosen in (("right", right), ("wrong", ~right)):
        if part := [p for p, keep in zip(predictions, chosen, strict=True) if keep]:
            figures[name] = {"rows": len(part)} | score_explanations(part, ks)

    subsets, names = np.array([example.subset for example in examples]), (*model.schema.labels, NON_ENTAILMENT)
    for subset in sorted(set(subsets.tolist()) - {""}):
        here = subsets == subset
        by_label = {names[i]: float(right[here & (gold == i)].mean()) for i in np.unique(gold[here])}
        figures.setdefault("by_subset", {})[subset] = {"accuracy": float(right[here].mean()), "by_label": by_label}
    if examples[0].family:
        figures["consistency"] = metrics.consistency(right, [example.family for example in examples])
    return figures


def score_explanations(predictions: Sequence[Prediction], ks: Sequence[int]) -> dict[str, Any]:
    figures: dict[str, Any] = score_sentences(predictions) if predictions[0].sentence else {}
    for i, name in enumerate(predictions[0].rankings):
        found = score_ranking([p.row for p in predictions], [p.rankings[name] for p in predictions], ks)
        figures |= (found if i == 0 else {}) | ({name: found} if name == "random" else {})
    return figures


def score_ranking(rows: Sequence[Row], rankings: Sequence[Ranking], run_ks: Sequence[int]) -> dict[str, Any]:
    by_k: dict[int, dict[str, float]] = {k: {} for k in rankings[0].selected}
    for k in rankings[0].cut:
        whole, rationale, rest = np.stack([ranking.cut[k] for ranking in rankings], 1)
        by_k[k] = {"comp": metrics.comprehensiveness(whole, rest), "suff": metrics.sufficiency(whole, rationale)}
    ours, paper = {}, {}
    for name in ("comp", "suff"):
        if set(metrics.AOPC_KS) <= set(rankings[0].cut):
            ours[name] = float(np.mean([by_k[k][name] for k in metrics.AOPC_KS]))  # the AOPC
        if metrics.PAPER_K in rankings[0].cut:
            paper[name] = by_k[metrics.PAPER_K][name] / 2  # the paper divides by one more than the number of k
    if gaps := [ranking.gap for ranking in rankings if ranking.gap]:
        ours["completeness_gap"] = metrics.ratio(*np.abs(gaps).sum(0))

    marked = [i for i, row in enumerate(rows) if row.gold.any()]  # the others have nothing to agree with
    if marked:
        gold, scores = [rows[i].gold for i in marked], [rankings[i].scores for i in marked]
        gold_spans = [metrics.spans(rows[i].gold, rows[i].lengths) for i in marked]
        for k, figures in by_k.items():
            selected = [rankings[i].selected[k] for i in marked]
            selected_spans = [metrics.spans(rankings[i].selected[k], rows[i].lengths) for i in marked]
            figures["token_f1"] = metrics.token_f1(selected, gold)
            figures["token_f1_micro"] = metrics.f1(np.concatenate(selected), np.concatenate(gold))
            figures["iou_f1"] = metrics.iou_f1(selected_spans, gold_spans)
        for name in ("token_f1", "token_f1_micro", "iou_f1"):
            ours[name] = float(np.mean([by_k[k][name] for k in run_ks]))
        ours["auprc"] = metrics.auprc(scores, gold)

        # Each piece takes its word's value. A special token's word is -1, so it takes the appended one.
        words = [rows[i].tokens[2, : rows[i].widths[0]] for i in marked]
        token_scores = [np.pad(s, (0, 1), constant_values=-np.inf)[w] for s, w in zip(scores, words, strict=True)]
        token_gold = [np.append(g, False)[w] for g, w in zip(gold, words, strict=True)]
        paper["token_f1"] = metrics.paper_token_f1(token_scores, token_gold)
        paper["auprc"] = metrics.auprc(token_scores, token_gold)
    return ours | {"by_k": {str(k): figures for k, figures in by_k.items()}, "paper": paper}


def score_sentences(predictions: Sequence[Prediction]) -> dict[str, float]:
    said = [(p.sentence, p.row.example, int(p.probabilities.argmax())) for p in predictions if p.sentence]
    figures = {"copy_rate": metrics.copy_rate([s.text for s, _, _ in said], [e.texts[-1] for _, e, _ in said])}
    figures["label_recovery"] = float(np.mean([s.recovered == label for s, _, label in said]))
    if explained := [(s, e) for s, e, _ in said if e.explanations]:
        loss = metrics.ratio(sum(s.gold_loss for s, _ in explained), sum(s.gold_tokens for s, _ in explained))
        references = [e.explanations[:2] for _, e in explained]  # the third person is kept to compare with
        figures["perplexity"] = math.exp(min(loss, 700))
        figures["bleu"] = metrics.bleu([s.text for s, _ in explained], references)
        figures["bleu_copy"] = metrics.bleu([e.texts[-1] for _, e in explained], references)
        if three := [e.explanations for _, e in explained if len(e.explanations) > 2]:
            figures["bleu_human"] = metrics.bleu([texts[2] for texts in three], [texts[:2] for texts in three])
    return figures
