"""Explainers that need no training: (model, batch) to a score for each word, (B, W).

Each but the controls explains the class in `batch.labels`. The letters in shapes are refer.py's.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from baselines.regression import lime_kernel, regress, shapley_kernel
from formats import Batch
from method import Method, of_class
from refer import TaskModel
from settings import CUTS, IG_STEPS


class Explainer(NamedTuple):
    rank: Callable[..., Tensor]
    needs_gradient: bool = False
    needs_gate: bool = False
    needs_highlights: bool = False
    signed: bool = True  # whether a score below 0 speaks against the class
    # A control asks the model nothing. It stands in for the selection of a method that makes one.
    is_control: bool = False
    gap: Callable | None = None  # how far the scores are from exact, if they are a sum over steps
    has_steps: bool = False  # whether `rank` takes `steps`, of which more are slower and better


@torch.enable_grad()
def attribute(
    task: TaskModel,
    batch: Batch,
    labels: Tensor | None = None,
    trained: bool = False,
    twice: bool = False,
) -> tuple[Tensor, Tensor]:
    """The logits, and each word's vectors times a logit's gradient in them.

    labels: whose logit, if not the predicted class's.
    trained: the logits go into a loss. twice: so do the scores, which takes a second derivative.
    """
    vectors = task.embed(batch.ids)[0].requires_grad_()  # (S, T, D)
    with sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():  # fused kernels have none
        logits = task(replace(batch, ids=vectors))
    logit = logits.amax(1) if labels is None else of_class(logits, labels)
    (gradient,) = torch.autograd.grad(
        logit.sum(), vectors, retain_graph=trained, create_graph=twice
    )
    scores = batch.to_words((vectors * gradient).sum(-1), "sum")
    return logits, scores if twice else scores.detach()


def gradient_x_input(model: Method, batch: Batch) -> Tensor:
    return attribute(model.task, batch, batch.labels)[1]


@torch.enable_grad()
def gate_gradient(model: Method, batch: Batch) -> Tensor:
    """The slope of the class's log-probability in each word's gate (model.py)."""
    keep = batch.words.float().requires_grad_()
    log_p = of_class(model.task(batch, keep).log_softmax(1), batch.labels)
    return torch.autograd.grad(log_p.sum(), keep)[0]


def copies(batch: Batch, wanted: Tensor, tokens: int) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """A copy of example i for each nonzero `wanted[i, j]`, in parts of at most so many tokens.

    Yields each part, with the i and the j of its rows.
    """
    size = max(1, tokens * len(batch.rows) // batch.ids.numel())
    for jobs in wanted.nonzero().split(size):
        i, j = jobs.T
        yield batch.take(i.tolist()), i, j


def path_ends(model: Method, batch: Batch) -> tuple[Tensor, Tensor]:
    """Token vectors, (S, T, D): a blank with padding's in place of every word's, and the input."""
    vectors, padding = model.task.embed(batch.ids)
    blank = torch.where(batch.word_index[..., None] >= 0, padding, vectors)
    return blank.detach(), vectors.detach()


def integrated_gradients(model: Method, batch: Batch, steps: int = IG_STEPS) -> Tensor:
    """Sundararajan et al. 2017: the class's logit's gradient, summed from a blank to x."""
    scores = torch.zeros_like(batch.words, dtype=torch.float32)
    points, weights = map(scores.new_tensor, np.polynomial.legendre.leggauss(steps))  # on [-1, 1]
    wanted = scores.new_ones(len(scores), steps)
    for part, example, step in copies(batch, wanted, model.settings.batch_tokens):
        start, end = path_ends(model, part)
        along = ((points[step] + 1) / 2).repeat_interleave(len(end) // len(step))  # (S,)
        with torch.enable_grad():
            vectors = start.lerp(end, along[:, None, None]).requires_grad_()
            logits = of_class(model.task(replace(part, ids=vectors)), part.labels)
            (gradient,) = torch.autograd.grad(logits, vectors, weights[step] / 2)
        by_token = ((end - start) * gradient).sum(-1)
        scores.index_add_(0, example, part.to_words(by_token, "sum"))
    return scores


def completeness_gap(model: Method, batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Exact integrated gradients add up to f(x) - f(blank). Returns the error, and that; (B,)."""
    start, end = (model.task(replace(batch, ids=vectors)) for vectors in path_ends(model, batch))
    change = of_class(end - start, batch.labels)
    return scores.sum(1) - change, change


def leave_one_out(model: Method, batch: Batch) -> Tensor:
    """How far the class's probability falls when the word alone is deleted."""
    whole = of_class(model.task(batch).softmax(1), batch.labels)
    scores = torch.zeros_like(batch.words, dtype=whole.dtype)
    for part, example, word in copies(batch, batch.words, model.settings.batch_tokens):
        keep = 1.0 - F.one_hot(word, scores.shape[1])
        without = of_class(model.task(part, keep).softmax(1), part.labels)
        scores[example, word] = whole[example] - without
    return scores


def random(_: Method, batch: Batch) -> Tensor:
    """Standard normal, and seeded by the words: the same in any batch, order or run."""
    scores = []
    for row in batch.rows:
        words = "\n".join(" ".join(text.split()) for text in row.example.texts)
        rng = np.random.default_rng(zlib.crc32(words.encode(errors="replace")))
        scores.append(torch.from_numpy(rng.standard_normal(len(row.gold), np.float32)))
    return pad_sequence(scores, batch_first=True).to(batch.words.device)


def gold(model: Method, batch: Batch) -> Tensor:
    """The human highlight first, then the other words, each in random order."""
    return 2.0 * batch.gold - 1 + random(model, batch) / 100


EXPLAINERS = {
    "ig": Explainer(
        integrated_gradients, needs_gradient=True, gap=completeness_gap, has_steps=True
    ),
    "gxi": Explainer(gradient_x_input, needs_gradient=True),
    "gate": Explainer(gate_gradient, needs_gate=True),
    "loo": Explainer(leave_one_out),
    "lime": Explainer(partial(regress, lime_kernel, steps=CUTS), has_steps=True),
    "shap": Explainer(partial(regress, shapley_kernel, steps=CUTS), has_steps=True),
    "random": Explainer(random, signed=False, is_control=True),
    "gold": Explainer(gold, signed=False, is_control=True, needs_highlights=True),
}
