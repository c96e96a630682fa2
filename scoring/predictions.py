"""Run a model over examples: its answers, its rankings, and its answers on the cut inputs.

Shapes: B examples, C classes, W words.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from numpy import ndarray
from torch import Tensor
from tqdm import tqdm

from aimle import top_k_percent
from baselines import EXPLAINERS, Explainer
from files import UserError
from formats import Batch, Row, collate, within_budget
from hardware import autocast, ranks, release_memory
from method import Answer, Method
from metrics import AOPC_KS
from pte import Sentence
from settings import IG_STEPS

OWN = Explainer(lambda model, batch: model.scores(batch))  # the ranking that a method makes itself
type Explainers = dict[str, Explainer]


@dataclass
class Ranking:
    """A score for each of an example's words, and what the model makes of the top k%."""

    scores: ndarray  # (W,): -inf for a word that the model did not read
    selected: dict[int, ndarray]  # by k: (W,) bool
    cut: dict[int, ndarray]  # by k: (3, C), the probabilities on x, on r, and on the rest
    gap: list[float] | None = None  # of integrated gradients: see `completeness_gap`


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


def pick_explainers(model: Method, name: str | None = None, steps: int = IG_STEPS) -> Explainers:
    """The explainer of that name, or else the method's own, if it has one."""
    if name is None:
        return {} if model.writes else {"own": OWN}
    if name not in EXPLAINERS or not 1 <= steps <= 4096:
        raise UserError(
            f"--explainer must be one of {', '.join(EXPLAINERS)}, and --steps from 1 to 4096"
        )
    explainer = EXPLAINERS[name]
    if explainer.needs_gradient and not model.differentiable:
        raise UserError(
            f"--explainer {name} needs a gradient, and none passes through a sentence; try loo"
        )
    if explainer.gap:
        explainer = explainer._replace(rank=partial(explainer.rank, steps=steps))
    return {name: explainer}


def test(
    model: Method, rows: Sequence[Row], explainers: Explainers, aopc: bool = True
) -> list[Prediction]:
    """The predictions behind every figure: at the run's k and the AOPC's, beside random ones."""
    if explainers:
        explainers = explainers | {"random": EXPLAINERS["random"]}
    return predict(model, rows, explainers, model.settings.k + (AOPC_KS if aopc else ()))


@torch.no_grad()
def predict(
    model: Method,
    rows: Sequence[Row],
    explainers: Explainers,
    cuts: Sequence[int] = (),  # each k at which to classify the rationale and the rest
    done: Callable | None = None,  # is told how many more rows are, in place of a progress bar
) -> list[Prediction]:
    settings = model.eval().settings
    order = ranks.share(sorted(range(len(rows)), key=lambda i: rows[i].size))
    parts = within_budget([rows[i] for i in order], settings.batch_tokens)
    hidden = None if ranks.MAIN and not done else True  # None: only where there is no terminal
    bar = tqdm(desc="evaluating", total=len(order), leave=False, disable=hidden)
    uncompiled = torch.compiler.set_stance("force_eager") if settings.compile else nullcontext()

    predictions = []
    with autocast(settings.device, settings.dtype), bar, uncompiled:
        for n, part in enumerate(parts, 1):
            predictions += predict_batch(model, collate(part, settings.device), explainers, cuts)
            (done or bar.update)(len(part))
            release_memory(n)
    numbered = dict(ranks.gather(list(zip(order, predictions, strict=True))))
    return [numbered[i] for i in range(len(rows))]


def probabilities(logits: Tensor) -> ndarray:
    return logits.softmax(-1).cpu().double().numpy()


def predict_batch(
    model: Method, batch: Batch, explainers: Explainers, cuts: Sequence[int]
) -> list[Prediction]:
    answer = model.answer(batch)
    predictions = list(map(Prediction, batch.rows, probabilities(answer.logits)))
    for prediction, sentence in zip(predictions, answer.sentences, strict=False):
        prediction.sentence = sentence
    for name, explainer in explainers.items():
        rankings = rank(model, batch, answer, explainer, cuts)
        for prediction, ranking in zip(predictions, rankings, strict=True):
            prediction.rankings[name] = ranking
    return predictions


def rank(
    model: Method, batch: Batch, answer: Answer, explainer: Explainer, cuts: Sequence[int]
) -> list[Ranking]:
    # FRESH and A2R read only the words that their own scores select. A control stands in for that
    # selection, and any other explainer ranks within it.
    selects = explainer is OWN and model.reads_rationale
    source = batch if explainer.is_control else answer.seen
    scores = answer.scores if selects else explainer.rank(model, source)

    gaps = torch.stack(explainer.gap(model, source, scores), 1).tolist() if explainer.gap else None
    read = source.to_words(source.mask.float(), "sum") > 0  # (B, W)
    if not selects:
        scores = scores.where(read, -torch.inf)

    def classify(r: Tensor) -> list[Tensor]:
        """The logits on x, on r, and on the rest."""
        if selects:  # at this k it would read r and no more: without r, nothing
            on_r = model.task(batch, r)
            return [on_r, on_r, model.task(batch, 0 * r)]
        return [answer.logits, model.task(source, r), model.task(source, 1 - r)]

    selected = {}
    cut = {}
    last = None
    for k in sorted({*cuts, *model.settings.k}):
        r = top_k_percent(scores, batch.words, k) * scores.isfinite()
        selected[k] = r.bool().cpu().numpy()
        if k in cuts:
            if last is None or not r.equal(last):  # in a short text, 1% and 5% are the same word
                found = probabilities(torch.stack(classify(r), 1))  # (B, 3, C)
            cut[k] = found
            last = r

    rankings = []
    for i, values in enumerate(scores.cpu().numpy()):
        W = len(batch.rows[i].gold)  # after that comes padding
        masks = {k: selected[k][i, :W] for k in selected}
        rankings.append(Ranking(values[:W], masks, {k: cut[k][i] for k in cut}, gaps and gaps[i]))
    return rankings
