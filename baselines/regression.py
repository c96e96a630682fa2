"""LIME and KernelSHAP: delete words at random, and regress the class's probability on which stay.

The two differ only in their kernel, which says how much the cuts of each size count.
Shapes: B examples, W words, n words in one row, N cuts of it.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from formats import Batch
from hardware import send
from method import Method

# From n to the weight of all the cuts that keep 0, 1, ... n words, for each of those sizes.
type Kernel = Callable[[int], ndarray]
PINNED = 1e6  # the weight of a cut that the fit must pass through
RIDGE = 1e-6


def lime_kernel(n: int) -> ndarray:
    """Ribeiro et al. 2016, with their library's width: cuts near the whole text count most."""
    cosine = np.sqrt(np.arange(n + 1) / n)
    weights = np.exp(-0.5 * ((1 - cosine) / 0.25) ** 2)
    weights[n] = 0.001  # the whole text is a single cut among their thousands
    return weights


def shapley_kernel(n: int) -> ndarray:
    """Lundberg and Lee 2017. With every cut, the regression gives the exact Shapley values."""
    size = np.arange(1, n)
    return np.concat([[PINNED], (n - 1) / (size * (n - size)), [PINNED]])


def draw_cuts(kernel: ndarray, budget: int, rng: np.random.Generator) -> tuple[ndarray, ndarray]:
    """About `budget` different cuts, (N, n) bool, and their weights. A short text gets them all."""
    n = len(kernel) - 1
    if 2**n <= budget:
        cuts = (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(bool)
        of_each_size = np.array([math.comb(n, size) for size in range(n + 1)])
        return cuts, (kernel / of_each_size)[cuts.sum(1)]

    between = kernel[1:-1]  # the empty text and the whole one are always taken
    sizes = rng.choice(np.arange(1, n), budget, p=between / between.sum())
    cuts = rng.random((budget, n)).argsort(1) < sizes[:, None]
    if np.allclose(between, between[::-1]):  # then a cut and its rest cancel each other's noise
        cuts[1::2] = ~cuts[: budget - 1 : 2]
    cuts, counts = np.unique(cuts, axis=0, return_counts=True)
    ends = np.array([[False] * n, [True] * n])
    return np.concat([ends, cuts]), np.concat([kernel[[0, n]], between.sum() * counts / budget])


def fit(cuts: ndarray, weights: ndarray, values: ndarray) -> ndarray:
    """Weighted least squares, with an intercept: a slope for each word."""
    x = np.column_stack([np.ones(len(cuts)), cuts])  # (N, 1 + n)
    weighted = x.T * weights
    return np.linalg.solve(weighted @ x + RIDGE * np.eye(x.shape[1]), weighted @ values)[1:]


def regress(kernel: Kernel, model: Method, batch: Batch, steps: int) -> Tensor:
    """(B, W). A row gets `steps` cuts, and two more a word, so that a long one has enough."""
    B, W = batch.words.shape
    lengths = [len(row.gold) for row in batch.rows]
    # Seeded by the length alone, a row gets the same cuts in any batch.
    drawn = [draw_cuts(kernel(n), steps + 2 * n, np.random.default_rng(n)) for n in lengths]
    keep = np.concat([np.pad(cuts, ((0, 0), (0, W - cuts.shape[1]))) for cuts, _ in drawn])
    example = np.repeat(np.arange(B), [len(cuts) for cuts, _ in drawn])
    values = probabilities_of(model, batch, example, keep)

    scores = np.zeros((B, W), np.float32)
    for i, (cuts, weights) in enumerate(drawn):
        scores[i, : lengths[i]] = fit(cuts, weights, values[example == i])
    return send(scores, batch.words.device)


def probabilities_of(model: Method, batch: Batch, example: ndarray, keep: ndarray) -> ndarray:
    """The class's probability on each cut. Cuts of one length run together, whatever their text."""
    pieces = batch.to_words(batch.mask.float(), "sum").cpu().numpy()  # (B, W)
    sizes = np.array([row.size for row in batch.rows])
    tokens = sizes[example] - np.einsum("nw,nw->n", ~keep, pieces[example])
    order = tokens.argsort()
    part_of = tokens[order].cumsum() // model.settings.batch_tokens

    values = np.zeros(len(keep))
    for jobs in np.split(order, np.flatnonzero(np.diff(part_of)) + 1):
        part = batch.take(example[jobs].tolist())
        logits = model.task(part, send(keep[jobs], batch.words.device).float())
        values[jobs] = torch.take_along_dim(logits.softmax(1), part.labels[:, None], 1)[:, 0].cpu()
    return values
