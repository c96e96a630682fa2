"""A transformer encoder for the public weights of BERT, MiniLM, RoBERTa and BigBird, which hub.py loads.

The four are one network with small differences, which `EncoderConfig` holds. What REFER adds is
the `gate`: a way to ask how the output would change if a token were attended to a little less.

Shapes: B examples, T tokens (word pieces and special tokens), D width, H heads, d = D / H,
N blocks, R random blocks.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hardware import Linear, dropout, send


@dataclass(frozen=True)
class EncoderConfig:
    family: str  # "bert", "roberta" or "big_bird"
    vocab: int
    width: int
    layers: int
    heads: int
    hidden: int  # of the feed-forward
    positions: int  # the longest input
    types: int
    eps: float
    gelu: Literal["none", "tanh"]  # exact, or the tanh approximation
    sparse: bool  # whether a long input gets block-sparse attention
    block: int  # tokens a block
    random_blocks: int

    def blocks(self, length: int) -> int:
        """The blocks that an input of this length is cut into, or 0 if it gets full attention."""
        short = length <= (5 + 2 * self.random_blocks) * self.block  # BigBird's rule: up to 704 tokens
        return math.ceil(length / self.block) if self.sparse and not short else 0


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, scale: float | None = None) -> Tensor:
    """softmax(q k' / sqrt(d) + bias) v, with dropout p. q, k, v: (B, H, T, d); bias broadcasts to (B, H, T, T)."""
    B, H, queries, d = q.shape
    # The CPU's fused kernel has neither dropout nor a gradient for the bias, and is slower on short inputs.
    if not q.is_cpu or torch.compiler.is_compiling() or (queries > 128 and not p and not bias.requires_grad):
        if bias.requires_grad and not q.requires_grad:
            q = q.detach().requires_grad_()  # CUDA prepares for a backward pass only if q, k or v asks for one
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), p, scale=scale)

    tiny = k.shape[2] <= 48  # products this small are faster in float32 than in bf16
    dtype = torch.float32 if tiny and k.dtype == torch.bfloat16 else k.dtype
    bias = bias.expand(B, H, -1, -1)
    with torch.autocast("cpu", enabled=False):
        q, k, v, bias = (x.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1) for x in (q, k, v, bias))
        weights = torch.baddbmm(bias, q, k.mT, alpha=scale or d**-0.5).softmax(-1)  # (B * H, T, T)
        return (dropout(weights, p) @ v).unflatten(0, (B, H))


# BigBird's block-sparse attention (Zaheer et al. 2020) -------------------------------------------
#
#                  key block
#               0 1 2 3 4 5 6 7 8 9
#            0  G G G G G G G G G G     G  global: the first and last blocks see, and are seen by, all
#            1  G w w . . . r . . G     w  window: a block sees itself and its two neighbours
#     query  2  G w w w . . . . r G     r  random: and a few more (3; drawn here, 1), fixed for each
#     block  3  G . w w w . r . . G        layer and head, so that any two tokens are few hops apart
#            4  G r . w w w . . . G
#            :  G       . . .       G     Each row but the two global ones reads 8 blocks, however long
#            9  G G G G G G G G G G     the input is. So the cost grows with T, not with T squared.

CHUNK = 2**21  # logits that a CPU computes at a time: few enough to stay in its cache


def block_pattern(random: Tensor) -> Tensor:
    """The key blocks that each inner query block sees: (H, N - 2, R) random ones to all (H, N - 2, 5 + R).

    -1 is an empty slot. A block that is listed twice counts twice.
    """
    heads, inner, _ = random.shape
    window = torch.arange(1, inner + 1)[:, None] + torch.tensor([-1, 0, 1])
    window[0, 0] = window[-1, -1] = -1  # these two are global blocks already
    fixed = torch.cat([torch.tensor([0, inner + 1]).expand(inner, 2), window], dim=1)
    return torch.cat([fixed.expand(heads, -1, -1), random], dim=2)


@functools.cache
def draw_pattern(config: EncoderConfig, layer: int, blocks: int) -> Tensor:
    """A layer's pattern for inputs of so many blocks: the same in training, evaluation and every process."""
    # Saved runs depend on this draw, and RandomState is the generator that numpy promises never to change.
    draws = np.random.RandomState([layer, blocks]).random_sample((config.heads, blocks - 2, blocks - 2))
    inner = np.arange(blocks - 2)
    draws[:, abs(inner[:, None] - inner) <= 1] = np.inf  # not the window again
    return block_pattern(torch.from_numpy(1 + draws.argsort()[..., : config.random_blocks]))


def attend_by_blocks(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pattern: Tensor) -> Tensor:
    """As `attend`, over the blocks in `pattern`, (H, N - 2, slots). T is N whole blocks.

    There is no dropout on these weights, as there is none in BigBird's.
    """
    B, H, T, d = q.shape
    _, inner, slots = pattern.shape  # inner: the blocks between the first and the last
    N, size = inner + 2, T // (inner + 2)  # blocks, and tokens a block
    first, middle, last = q.split([size, inner * size, size], dim=2)

    # The two global blocks attend to every key.
    ends = attend(torch.cat([first, last], dim=2), k, v, bias, 0)  # (B, H, 2 * size, d)

    # Each inner block of each head gets a copy of the keys that it sees. It is then a small full
    # attention, `size` queries by `slots * size` keys, and `attend` takes it as a head of its own.
    def lay_out(x: Tensor) -> Tensor:  # (B, H, T, width) to (B, H * inner, slots * size, width)
        seen = pattern.clamp(min=0) + N * torch.arange(H, device=q.device)[:, None, None]  # among all H * N blocks
        return x.reshape(B, H * N, -1).index_select(1, seen.flatten()).view(B, H * inner, slots * size, -1)

    empty = (pattern < 0).repeat_interleave(size, dim=2).view(H * inner, 1, slots * size)
    seen_bias = lay_out(bias.expand(B, H, 1, T).mT).mT.masked_fill(empty, -torch.inf)
    middle = attend(middle.reshape(B, H * inner, size, d), lay_out(k), lay_out(v), seen_bias, 0)
    return torch.cat([ends[:, :, :size], middle.reshape(B, H, inner * size, d), ends[:, :, size:]], dim=2)


def attend_sparsely(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pattern: Tensor) -> Tensor:
    """`attend_by_blocks` in little memory. Its copies are 8 times the input, so the backward pass makes them again."""
    B, H, T, _ = q.shape
    keys = pattern.shape[2] * T // (pattern.shape[1] + 2)  # slots * tokens a block: the keys that a query sees
    heads = max(1, CHUNK // (B * T * keys)) if q.is_cpu else H  # how many to run at a time
    chunks = zip(*(x.contiguous().split(heads, 1) for x in (q, k, v)), pattern.split(heads), strict=True)
    saving = functools.partial(checkpoint, attend_by_blocks, use_reentrant=False)
    run: Any = saving if torch.is_grad_enabled() else attend_by_blocks  # its first call makes a slow import
    return torch.cat([run(*qkv, bias, part) for *qkv, part in chunks], 1)


class Layer(nn.Module):
    """Attention, then a feed-forward; each is added to its input and normalised (post-norm)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.heads, self.gelu = config.heads, config.gelu
        self.qkv = Linear(config.width, 3 * config.width)  # one product is faster than three
        self.out = Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width, config.eps)
        self.up = Linear(config.width, config.hidden)
        self.down = Linear(config.hidden, config.width)
        self.output_norm = nn.LayerNorm(config.width, config.eps)

    def attention(self, x: Tensor, bias: Tensor, pattern: Tensor | None, p: float, first_only: bool) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))  # (B, H, T, d)
        if first_only:
            q, pattern = q[:, :, :1], None  # the first token is global: it sees every key
        context = attend(q, k, v, bias, p) if pattern is None else attend_sparsely(q, k, v, bias, pattern)
        return context.transpose(1, 2).flatten(2)  # (B, T, D)

    def forward(self, x: Tensor, bias: Tensor, pattern: Tensor | None, p: float, first_only: bool) -> Tensor:
        context = self.attention(x, bias, pattern, p, first_only)
        x = self.attention_norm((x[:, :1] if first_only else x) + dropout(self.out(context), p))
        return self.output_norm(x + dropout(self.down(F.gelu(self.up(x), approximate=self.gelu)), p))


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.dropout = config, dropout
        self.pattern: Callable[[EncoderConfig, int, int], Tensor] = draw_pattern  # swap it to try another
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.types = nn.Embedding(config.types, config.width)
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))

    def forward(
        self, ids: Tensor, types: Tensor, mask: Tensor, gate: Tensor | None = None, first_only: bool = False
    ) -> Tensor:
        """Token ids (B, T), or their vectors (B, T, D), to hidden states (B, T, D).

        types: (B, T) segment ids. mask: (B, T), False on the padding, which is on the right.
        gate: (B, T), 1 at every token. It changes nothing, but its gradient tells what each token
            is worth: it stands for a factor on the token's attention weight as a key, in every layer.
        first_only: return (B, 1, D). A classifier reads no more, so the last layer skips the rest.
        """
        p = self.dropout if self.training else 0.0
        if self.config.family != "bert":
            types = torch.zeros_like(types)  # RoBERTa and BigBird were pre-trained on type 0 alone
        x = ids if ids.is_floating_point() else self.tokens(ids)
        x = x + self.types(types) + self.positions.weight[: mask.shape[1]]
        x = self.norm(dropout(x, p)) if self.config.family == "big_bird" else dropout(self.norm(x), p)

        # Scaling a key's weight by gate adds log(gate) to its logit. At gate = 1, gate - 1 has that value and slope.
        bias = torch.where(mask, 0.0 if gate is None else gate - 1, -torch.inf)  # (B, T)
        if not self.config.blocks(mask.shape[1]):
            return self.run_layers(x, bias, 0, p, first_only)

        # An example's own length decides its pattern, never its batch's. Those that share one run together.
        lengths = mask.sum(1).tolist()
        out = x.new_zeros(x[:, :1].shape if first_only else x.shape)
        for blocks in sorted(set(map(self.config.blocks, lengths))):
            rows = [i for i, length in enumerate(lengths) if self.config.blocks(length) == blocks]
            width = blocks * self.config.block if blocks else max(lengths[i] for i in rows)
            extra = width - mask.shape[1]  # where it is negative, F.pad cuts
            fitted = F.pad(x[rows], (0, 0, 0, extra)), F.pad(bias[rows], (0, extra), value=-torch.inf)
            hidden = self.run_layers(*fitted, blocks, p, first_only)[:, : out.shape[1]]
            out[rows, : hidden.shape[1]] = hidden
        return out

    def run_layers(self, x: Tensor, bias: Tensor, blocks: int, p: float, first_only: bool) -> Tensor:
        for i, layer in enumerate(self.layers):
            pattern = send(self.pattern(self.config, i, blocks), x.device) if blocks else None
            x = layer(x, bias[:, None, None, :], pattern, p, first_only and layer is self.layers[-1])
        return x
