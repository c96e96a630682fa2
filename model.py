"""A transformer encoder, for the public weights of BERT, DistilBERT, RoBERTa and BigBird.

The four are one network with small differences, which `EncoderConfig` holds. What REFER adds is
THE GATE: a way to ask how the output would change if a token were attended to a little less.

`attend`, `dropout` and `Linear` compute what torch's own do, by the fastest way on this machine.
Long inputs get BigBird's sparse attention, which hardware/sparse.py draws.

Shapes: B sequences, T tokens (word pieces and special tokens), D width, H heads, d = D / H.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hardware import Linear, attend, dropout, send
from hardware.sparse import attend_sparsely, draw_pattern, run_by_blocks


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.dropout = 0.0  # a Method sets it
        self.pattern = draw_pattern  # of sparse attention: swap it to try another
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.types = nn.Embedding(config.types, config.width)
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))

    def forward(
        self,
        ids: Tensor,  # (B, T), or their vectors (B, T, D)
        types: Tensor,  # (B, T): which text of a pair a token is from
        mask: Tensor,  # (B, T): False on the padding, which is on the right
        gate: Tensor | None = None,  # (B, T): 1 wherever `mask` is True
        first_only: bool = False,  # a classifier reads the first token alone
    ) -> Tensor:
        """The hidden states, (B, T, D), or with `first_only` (B, 1, D)."""
        T = mask.shape[1]
        p = self.dropout if self.training else 0.0
        if self.config.family != "bert":
            types = torch.zeros_like(types)  # the others were pre-trained on type 0 alone
        x = ids if ids.is_floating_point() else self.tokens(ids)
        x = x + self.types(types) + self.positions.weight[:T]  # (B, T, D)
        if self.config.family == "big_bird":  # it has these two in the other order
            x = self.norm(dropout(x, p))
        else:
            x = dropout(self.norm(x), p)

        # THE GATE. Deleting a token has no derivative, but turning down the attention to it has.
        #   - To multiply a key's attention weight by `gate`, add log(gate) to its logit.
        #   - At gate = 1, log(gate) has the same value and the same slope as gate - 1.
        # So we add gate - 1, in every layer. That is 0 and changes no output, but the gradient
        # that reaches `gate` says what each token is worth.
        bias = 0.0 if gate is None else gate - 1
        bias = torch.where(mask, bias, -torch.inf)  # (B, T): nothing attends to padding

        run = partial(self.run_layers, p=p, first_only=first_only)
        if self.config.blocks(T):
            return run_by_blocks(run, x, bias, self.config, first_only)
        return run(x, bias, blocks=0)

    def run_layers(
        self, x: Tensor, bias: Tensor, blocks: int, p: float, first_only: bool
    ) -> Tensor:
        bias = bias[:, None, None, :]  # (B, 1, 1, T): the same for each head and query
        for i, layer in enumerate(self.layers):
            pattern = send(self.pattern(self.config, i, blocks), x.device) if blocks else None
            # Only the last layer can skip the other tokens: until then, the first attends to them.
            x = layer(x, bias, pattern, p, first_only and layer is self.layers[-1])
        return x


class Layer(nn.Module):
    """Attention, then a feed-forward; each is added to its input and normalised (post-norm)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = Linear(config.width, 3 * config.width)  # one product is faster than three
        self.out = Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width, config.eps)
        self.up = Linear(config.width, config.hidden)
        self.down = Linear(config.hidden, config.width)
        self.output_norm = nn.LayerNorm(config.width, config.eps)

    def forward(
        self, x: Tensor, bias: Tensor, pattern: Tensor | None, p: float, first_only: bool
    ) -> Tensor:
        context = self.attention(x, bias, pattern, p, first_only)
        if first_only:
            x = x[:, :1]
        x = self.attention_norm(x + dropout(self.out(context), p))
        hidden = F.gelu(self.up(x), approximate=self.config.gelu)
        return self.output_norm(x + dropout(self.down(hidden), p))

    def attention(
        self, x: Tensor, bias: Tensor, pattern: Tensor | None, p: float, first_only: bool
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.config.heads, -1))  # (B, T, 3, H, d)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))  # (B, H, T, d) each
        if first_only:  # the first token sees every key, even in sparse attention
            context = attend(q[:, :, :1], k, v, bias, p)
        elif pattern is None:
            context = attend(q, k, v, bias, p)  # softmax(q k' / sqrt(d) + bias) v
        else:
            context = attend_sparsely(q, k, v, bias, pattern)
        return context.transpose(1, 2).flatten(2)  # (B, T, D)


@dataclass(frozen=True)
class EncoderConfig:
    family: str  # "bert" (MiniLM is one), "distilbert", "roberta" (XLM-R is one) or "big_bird"
    vocab: int
    width: int
    layers: int
    heads: int
    hidden: int  # the width of the feed-forward
    positions: int  # the longest input
    types: int
    eps: float
    gelu: str  # its approximation: "none" or "tanh"
    sparse: bool  # whether a long input gets block-sparse attention
    block: int  # tokens a block
    random_blocks: int

    def blocks(self, length: int) -> int:
        """The blocks that an input of this length is cut into, or 0 if it gets full attention."""
        longest_full = (5 + 2 * self.random_blocks) * self.block  # BigBird's rule: 704 tokens
        if self.sparse and length > longest_full:
            return math.ceil(length / self.block)
        return 0
