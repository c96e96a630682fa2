"""Run a model over examples: its answers, its rankings, and its answers on the cut inputs.

Shapes: B examples, C classes, W words.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor
from tqdm import tqdm

from baselines import EXPLAINERS, Explainer
from files import UserError
from formats import Batch, Row, collate, within_budget
from hardware import autocast, ranks, upkeep
from method import Answer, Method, Signed
from metrics import AOPC_KS
from pte import Sentence
from scoring.auto import as_many_as_needed
from settings import AUTO, Size, in_order

OWN = Explainer(lambda model, batch: model.scores(batch), signed=False)  # a method's own ranking
SPREAD = 1.2  # on a CPU, the longest row of a part over its shortest, at most
type Explainers = dict[str, Explainer]


@dataclass
class Ranking:
    """A score for each of an example's words, and what the model makes of each rationale."""

    scores: ndarray  # (W,): -inf for a word that the model did not read
    selected: dict[Any, ndarray]  # by size: (W,) bool
    cut: dict[Any, ndarray]  # by size: (3, C), the probabilities on x, on r, and on the rest
    gap: list[float] | None = None  # of integrated gradients: see `completeness_gap`
    effects: ndarray | None = None  # (W,): for the class or against it, where that is known


@dataclass
class Prediction:
    row: Row
    probabilities: ndarray  # (C,)
    rankings: dict[str, Ranking] = field(default_factory=dict)  # by explainer
    sentence: Sentence | None = None

    @property
    def label(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def ranking(self) -> Ranking:
        """The one that is reported. Any other is a control."""
        return next(iter(self.rankings.values()))


def pick_explainers(model: Method, name: str | None = None, steps: int | None = None) -> Explainers:
    """The explainer of that name, or else the method's own, if it has one."""
    if name is None:
        return {} if model.writes else {"own": OWN}
    if name not in EXPLAINERS or not (steps is None or 1 <= steps <= 4096):
        raise UserError(
            f"--explainer must be one of {', '.join(EXPLAINERS)}, and --steps from 1 to 4096"
        )
    explainer = EXPLAINERS[name]
    if explainer.needs_gradient and not model.differentiable:
        raise UserError(
            f"--explainer {name} needs a gradient, and none passes through a sentence; try loo"
        )
    if explainer.needs_gate and model.writes:
        raise UserError(f"--explainer {name} needs an encoder's gate, which T5 lacks; try loo")
    if explainer.has_steps and steps:
        explainer = explainer._replace(rank=partial(explainer.rank, steps=steps))
    return {name: explainer}


def usual_sizes(model: Method) -> tuple[Size, ...]:
    """What people are shown, unless they ask. FRESH's and A2R's rationale is what they read."""
    fixed = model.reads_rationale or model.settings.old_labels
    return model.settings.k if fixed else (AUTO,)


def test(model: Method, rows: Sequence[Row], explainers: Explainers) -> list[Prediction]:
    """The predictions behind every figure: at the run's k, the AOPC's and auto, beside chance."""
    if explainers:
        explainers = explainers | {"random": EXPLAINERS["random"]}
    return predict(model, rows, explainers, (*model.settings.k, *AOPC_KS, AUTO))


@torch.no_grad()
def predict(
    model: Method,
    rows: Sequence[Row],
    explainers: Explainers,
    cuts: Sequence[Size] = (),  # each size at which to classify the rationale and the rest
    done: Callable | None = None,  # is told how many more rows are, in place of a progress bar
    label: int | None = None,  # the class to explain, if not the predicted one
) -> list[Prediction]:
    settings = model.eval().settings
    order = ranks.share(sorted(range(len(rows)), key=lambda i: rows[i].size))
    parts = parts_to_predict(model, [rows[i] for i in order])
    hidden = None if ranks.MAIN and not done else True  # None: only where there is no terminal
    bar = tqdm(desc="evaluating", total=len(order), leave=False, disable=hidden)
    uncompiled = torch.compiler.set_stance("force_eager") if settings.compile else nullcontext()

    predictions = []
    with autocast(settings.device, settings.dtype), bar, uncompiled:
        for n, part in enumerate(parts, 1):
            batch = collate(part, settings.device)
            predictions += predict_batch(model, batch, explainers, cuts, label)
            (done or bar.update)(len(part))
            upkeep(n)
    numbered = dict(ranks.gather(list(zip(order, predictions, strict=True))))
    return [numbered[i] for i in range(len(rows))]


def parts_to_predict(model: Method, rows: list[Row]) -> list[list[Row]]:
    """Of rows in order of size.

    A CPU pays for padding, so there a part's rows are of like length. A GPU, and T5's
    decoding, pay more for each further pass.
    """
    budget = model.settings.batch_tokens
    if model.settings.device != "cpu" or model.writes:
        return within_budget(rows, budget)
    alike = groupby(rows, key=lambda row: int(math.log(row.size, SPREAD)))
    return [*within_budget(list(group), budget) for _, group in alike]


def probabilities(logits: Tensor) -> ndarray:
    return logits.softmax(-1).cpu().double().numpy()


def predict_batch(
    model: Method, batch: Batch, explainers: Explainers, cuts: Sequence[Size], label: int | None
) -> list[Prediction]:
    answer = model.answer(batch)
    predictions = list(map(Prediction, batch.rows, probabilities(answer.logits)))
    for prediction, sentence in zip(predictions, answer.sentences, strict=False):
        prediction.sentence = sentence
    for name, explainer in explainers.items():
        # The random control is for comparing at equal sizes, which auto would not give it.
        sizes = [k for k in cuts if k != AUTO or name == next(iter(explainers))]
        rankings = rank(model, batch, answer, explainer, sizes, label)
        for prediction, ranking in zip(predictions, rankings, strict=True):
            prediction.rankings[name] = ranking
    return predictions


def score_words(
    model: Method, batch: Batch, explainer: Explainer, is_predicted: Tensor
) -> tuple[Tensor, Tensor | None]:
    """What to rank by, (B, W), and if the ranking is for a class, each word's effect on it."""
    found = explainer.rank(model, batch)
    if not isinstance(found, Signed):
        return found, found if explainer.signed else None
    # People mark the reasons for the right answer, which say nothing of another class.
    return found.scores.where(is_predicted[:, None], found.effects), found.effects


def rank(
    model: Method,
    batch: Batch,
    answer: Answer,
    explainer: Explainer,
    cuts: Sequence[Size],
    label: int | None,
) -> list[Ranking]:
    # FRESH and A2R read only the words that their own scores select. A control stands in for that
    # selection, and any other explainer ranks within it.
    selects = explainer is OWN and model.reads_rationale
    source = batch if explainer.is_control else answer.seen
    predicted = answer.logits.argmax(1)
    explained = predicted if label is None else torch.full_like(predicted, label)
    is_predicted = explained == predicted
    source = replace(source, labels=explained)

    if selects:
        scores, effects = answer.scores, None
    else:
        scores, effects = score_words(model, source, explainer, is_predicted)
    if label is not None and effects is None:
        raise UserError("this ranking is for no class, so --label needs --explainer gate or loo")

    gaps = torch.stack(explainer.gap(model, source, scores), 1).tolist() if explainer.gap else None
    read = source.to_words(source.mask.float(), "sum") > 0  # (B, W)
    of_read = scores.where(read, -torch.inf)
    if not selects:
        scores = of_read

    def choose(k: Any) -> Tensor:
        if k != AUTO:
            return model.select(scores, batch.words, k) * scores.isfinite()
        threshold = model.settings.threshold if explainer is OWN else None
        return as_many_as_needed(model, source, of_read, is_predicted, threshold)

    def classify(r: Tensor) -> list[Tensor]:
        """The logits on x, on r, and on the rest."""
        if selects:  # at this k it would read r and no more: without r, nothing
            on_r = model.task(batch, r)
            return [on_r, on_r, model.task(batch, 0 * r)]
        return [answer.logits, model.task(source, r), model.task(source, 1 - r)]

    selected = {}
    cut = {}
    last = None
    for k in in_order({*cuts, *model.settings.k}):
        r = choose(k)
        selected[k] = r.bool().cpu().numpy()
        if k in cuts:
            if last is None or not r.equal(last):  # in a short text, 1% and 5% are the same word
                found = probabilities(torch.stack(classify(r), 1))  # (B, 3, C)
            cut[k] = found
            last = r

    rankings = []
    signs = None if effects is None else effects.cpu().numpy()
    for i, values in enumerate(scores.cpu().numpy()):
        W = len(batch.rows[i].gold)  # after that comes padding
        masks = {k: selected[k][i, :W] for k in selected}
        ranking = Ranking(values[:W], masks, {k: cut[k][i] for k in cut}, gaps and gaps[i])
        ranking.effects = None if signs is None else signs[i, :W]
        rankings.append(ranking)
    return rankings
