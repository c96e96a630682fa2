"""BigBird's block-sparse attention (Zaheer et al. 2020), whose cost grows with T and not T squared.

                 key block
              0 1 2 3 4 5 6 7 8 9
           0  G G G G G G G G G G     G  global: the first and last blocks see, and are seen by, all
           1  G w w . . . r . . G     w  window: a block sees itself and its two neighbours
    query  2  G w w w . . . . r G     r  random: and a few more (3; drawn here, 1), fixed for each
    block  3  G . w w w . r . . G        layer and head, so that any two tokens are few hops apart
           4  G r . w w w . . . G
           :  G       . . .       G   Each row but the two global ones reads 8 blocks, however long
           9  G G G G G G G G G G     the input is.

Shapes: B examples, T tokens, D width, H heads, d = D / H, N blocks, R random blocks.
`config` is a model.EncoderConfig.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hardware.kernels import attend

CHUNK = 2**21  # logits that a CPU computes at a time: few enough to stay in its cache


def block_pattern(random: Tensor) -> Tensor:
    """The key blocks that each inner query block sees, (H, N - 2, 5 + R), from the random ones.

    -1 is an empty slot. A block that is listed twice counts twice.
    """
    heads, inner, _ = random.shape
    ends = torch.tensor([0, inner + 1]).expand(heads, inner, 2)
    window = torch.arange(inner)[:, None] + torch.arange(3)
    window[0, 0] = window[-1, -1] = -1  # these two are global blocks already
    return torch.cat([ends, window.expand(heads, inner, 3), random], dim=2)


@functools.cache
def draw_pattern(config: Any, layer: int, blocks: int) -> Tensor:
    """A layer's pattern for so many blocks: the same in training, evaluation and every process."""
    # Saved runs depend on this draw, and RandomState is the generator that numpy will never change.
    rng = np.random.RandomState([layer, blocks])
    draws = rng.random_sample((config.heads, blocks - 2, blocks - 2))
    inner = np.arange(blocks - 2)
    draws[:, abs(inner[:, None] - inner) <= 1] = np.inf  # not the window again
    chosen = 1 + draws.argsort()[..., : config.random_blocks]
    return block_pattern(torch.from_numpy(chosen))


def run_by_blocks(run: Callable, x: Tensor, bias: Tensor, config: Any, first_only: bool) -> Tensor:
    """`run(x, bias, blocks)` on each group of examples that have the same number of blocks.

    So an example's own length decides its pattern, and never its batch's.
    x: (B, T, D). bias: (B, T), -inf on padding.
    """
    T = x.shape[1]
    lengths = bias.isfinite().sum(1).tolist()
    out = torch.zeros_like(x[:, :1] if first_only else x)
    for blocks in sorted(set(map(config.blocks, lengths))):
        rows = [i for i, length in enumerate(lengths) if config.blocks(length) == blocks]
        width = blocks * config.block or max(lengths[i] for i in rows)
        # Where `width - T` is negative, F.pad cuts.
        fitted = F.pad(x[rows], (0, 0, 0, width - T))
        fitted_bias = F.pad(bias[rows], (0, width - T), value=-torch.inf)
        hidden = run(fitted, fitted_bias, blocks)[:, :T]
        out[rows, : hidden.shape[1]] = hidden
    return out


def attend_sparsely(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pattern: Tensor) -> Tensor:
    """`attend_by_blocks` in little memory: its copies are 8 times the input."""
    B, H, T, _ = q.shape
    _, inner, slots = pattern.shape
    keys = slots * T // (inner + 2)  # that a query sees
    heads = max(1, CHUNK // (B * T * keys)) if q.is_cpu else H  # how many to run at a time
    run: Callable = attend_by_blocks
    if torch.is_grad_enabled():  # the backward pass makes the copies again
        run = functools.partial(checkpoint, attend_by_blocks, use_reentrant=False)
    chunks = [x.contiguous().split(heads, dim=1) for x in (q, k, v)]
    parts = zip(*chunks, pattern.split(heads), strict=True)
    return torch.cat([run(*qkv, bias, part) for *qkv, part in parts], dim=1)


def attend_by_blocks(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pattern: Tensor) -> Tensor:
    """As `attend`, over the blocks in `pattern`. T is N whole blocks.

    There is no dropout on these weights, as there is none in BigBird's.
    """
    B, H, T, d = q.shape
    _, inner, slots = pattern.shape  # inner: the blocks between the first and the last
    N = inner + 2
    size = T // N  # tokens a block
    first, middle, last = q.split([size, inner * size, size], dim=2)

    # The two global blocks attend to every key.
    ends = attend(torch.cat([first, last], dim=2), k, v, bias, 0)
    first, last = ends.split(size, dim=2)

    # Each inner block of each head gets a copy of the keys that it sees. It is then a small full
    # attention, `size` queries by `slots * size` keys, and `attend` takes it as a head of its own.
    head_starts = N * torch.arange(H, device=q.device)[:, None, None]
    seen = (head_starts + pattern.clamp(min=0)).flatten()  # among all H * N blocks

    def lay_out(x: Tensor) -> Tensor:
        """(B, H, T, width) to (B, H * inner, slots * size, width)."""
        copies = x.reshape(B, H * N, -1).index_select(1, seen)
        return copies.view(B, H * inner, slots * size, -1)

    empty = (pattern < 0).repeat_interleave(size, dim=2).view(H * inner, 1, -1)
    bias = lay_out(bias.expand(B, H, 1, T).mT).mT.masked_fill(empty, -torch.inf)
    middle = attend(middle.reshape(B, H * inner, size, d), lay_out(k), lay_out(v), bias, 0)
    return torch.cat([first, middle.reshape(B, H, -1, d), last], dim=2)
