"""T5, an encoder and a decoder of text, for the public weights of t5-small and flan-T5, which hub.py loads.

Beside BERT (model.py): the norm comes before each part and only rescales, nothing has a bias, and
there are no position vectors. Each head adds to its logits a learnt number for how far off the key is.

Raffel et al., "Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer", 2020.

Shapes: B examples, T input tokens, L output tokens, D width, H heads, d head width, V vocabulary.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hardware import Linear, dropout, linear, send
from model import attend

START, END = 0, 1  # START is also the padding


@dataclass(frozen=True)
class T5Config:
    vocab: int
    width: int
    layers: int
    decoder_layers: int
    heads: int
    head_width: int  # in flan-t5-small, heads * head_width is not the width
    hidden: int
    buckets: int
    max_distance: int
    eps: float
    gated: bool  # GELU(x W0) * x W1 in the feed-forward, or ReLU(x W)
    tied: bool  # whether the token table is also the output layer
    positions: int = 512  # the longest input that it was pre-trained on
    family: str = "t5"


def bucket(offset: Tensor, buckets: int, max_distance: int, causal: bool) -> Tensor:
    """A key's position less its query's, to a bucket: one each for near keys, and ever wider ones for far keys."""
    buckets //= 1 if causal else 2  # an encoder has a set for each side
    distance, exact = (-offset).clamp(min=0) if causal else offset.abs(), buckets // 2
    far = exact + ((distance.clamp(min=1) / exact).log() / math.log(max_distance / exact) * (buckets - exact)).long()
    side = 0 if causal else buckets * (offset > 0)
    return side + torch.where(distance < exact, distance, far.clamp(max=buckets - 1))


class Attention(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.heads, inner = config.heads, config.heads * config.head_width
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.q = Linear(config.width, inner, bias=False)
        self.kv = Linear(config.width, 2 * inner, bias=False)
        self.o = Linear(inner, config.width, bias=False)

    def keys(self, x: Tensor) -> Tensor:
        """(B, T, D) to keys and values, (2, B, H, T, d)."""
        return self.kv(x).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, kv: Tensor, bias: Tensor, p: float) -> Tensor:
        # x may hold C candidate outputs for each input: (B * C, L, D) is viewed as C * L queries on that input.
        q = self.q(x).view(kv.shape[1], -1, self.heads, kv.shape[-1]).transpose(1, 2)  # (B, H, L, d)
        k, v = kv.unbind()
        context = attend(q, k, v, bias, p, scale=1.0).transpose(1, 2)  # T5 does not divide by sqrt(d)
        return dropout(self.o(context.reshape(*x.shape[:2], -1)), p)


class FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.gated, self.norm = config.gated, nn.RMSNorm(config.width, config.eps)
        self.wi = Linear(config.width, 2 * config.hidden if config.gated else config.hidden, bias=False)
        self.wo = Linear(config.hidden, config.width, bias=False)

    def forward(self, x: Tensor, p: float) -> Tensor:
        x = self.wi(self.norm(x))
        x = F.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1] if self.gated else x.relu_()
        return dropout(self.wo(dropout(x, p)), p)


class Memory(NamedTuple):
    """The input, as the decoder reads it."""

    kv: list[Tensor]  # for each decoder layer, (2, B, H, T, d)
    bias: Tensor  # (B, 1, 1, T): -inf on padding


class Stack(nn.Module):
    """The encoder or the decoder."""

    def __init__(self, config: T5Config, decoder: bool) -> None:
        super().__init__()
        self.config, self.causal = config, decoder
        self.relative = nn.Embedding(config.buckets, config.heads)  # all layers share it
        layers = config.decoder_layers if decoder else config.layers
        parts = {"attention": Attention, "feed_forward": FeedForward} | ({"cross": Attention} if decoder else {})
        self.blocks: Any = nn.ModuleList(nn.ModuleDict({n: P(config) for n, P in parts.items()}) for _ in range(layers))
        self.norm = nn.RMSNorm(config.width, config.eps)

    def position_bias(self, start: int, stop: int) -> Tensor:
        """(1, H, stop - start, stop): for the queries from `start` on."""
        positions = torch.arange(stop, device=self.relative.weight.device)
        offset = positions - positions[start:, None]
        bias = self.relative(bucket(offset, self.config.buckets, self.config.max_distance, self.causal))
        return bias.permute(2, 0, 1).masked_fill((offset > 0) & self.causal, -torch.inf)[None]

    def forward(self, x: Tensor, bias: Tensor, p: float, memory: Memory | None, cache: list[Tensor]) -> Tensor:
        """`cache` holds each layer's keys and values of the earlier tokens, or nothing. These tokens' are added."""
        x, past = dropout(x, p), cache.copy()
        cache.clear()
        for i, block in enumerate(self.blocks):
            normed = block.attention.norm(x)
            kv = block.attention.keys(normed)
            cache.append(torch.cat([past[i], kv], dim=3) if past else kv)
            x = x + block.attention(normed, cache[i], bias, p)
            if memory:
                x = x + block.cross(block.cross.norm(x), memory.kv[i], memory.bias, p)
            x = x + block.feed_forward(x, p)
        return dropout(self.norm(x), p)


class T5(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config, self.dropout = config, 0.0  # a Method sets it
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.encoder, self.decoder = Stack(config, decoder=False), Stack(config, decoder=True)
        if not config.tied:
            self.head = Linear(config.width, config.vocab, bias=False)

    def encode(self, ids: Tensor, mask: Tensor) -> Memory:
        """ids: (B, T), or their vectors (B, T, D). mask: (B, T), False on padding."""
        padding = torch.where(mask, 0.0, -torch.inf)[:, None, None, :]
        x, bias = ids if ids.is_floating_point() else self.tokens(ids), self.encoder.position_bias(0, mask.shape[1])
        hidden = self.encoder(x, bias + padding, self.dropout if self.training else 0, None, [])
        return Memory([block.cross.keys(hidden) for block in self.decoder.blocks], padding)

    def decode(self, ids: Tensor, memory: Memory, cache: list[Tensor]) -> Tensor:
        """Output ids (B, L) that `cache` lacks, to hidden states (B, L, D). An input may have several outputs."""
        start = cache[0].shape[3] if cache else 0
        bias = self.decoder.position_bias(start, start + ids.shape[1])
        return self.decoder(self.tokens(ids), bias, self.dropout if self.training else 0, memory, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden * self.config.width**-0.5, self.tokens.weight) if self.config.tied else self.head(hidden)

    def log_likelihood(self, memory: Memory, prefixes: list[list[int]], outputs: list[list[int]]) -> Tensor:
        """log p(output | input, prefix) for each row, (B,)."""
        rows, device = [[START, *a, *b] for a, b in zip(prefixes, outputs, strict=True)], memory.bias.device
        ids = send(pad_sequence([torch.tensor(row) for row in rows], batch_first=True), device)  # (B, 1 + L)
        # Only the places that count go through the output layer, since V is large.
        places = [(i, len(prefix) + j) for i, prefix in enumerate(prefixes) for j in range(len(outputs[i]))]
        row, column = send(torch.tensor(places, dtype=torch.long).view(-1, 2), device).T
        logits = self.logits(self.decode(ids[:, :-1], memory, [])[row, column])
        losses = F.cross_entropy(logits, ids[row, column + 1], reduction="none")
        return -losses.new_zeros(ids.shape).index_put((row, column), losses).sum(1)

    @torch.no_grad()
    def generate(self, memory: Memory, prefixes: list[list[int]], limit: int) -> list[list[int]]:
        """Greedily, what follows each row's prefix: up to END, which is left out, or `limit` tokens."""
        dtype = torch.float32 if memory.bias.is_cpu else memory.kv[0].dtype  # or `attend` would convert at every step
        memory = Memory([kv.new_empty(kv.shape, dtype=dtype).copy_(kv) for kv in memory.kv], memory.bias)
        outputs = [[START, *prefix] for prefix in prefixes]
        rows, cache = list(range(len(outputs))), list[Tensor]()  # `rows` are those still in the tensors
        start, stop = 0, min(map(len, outputs))  # the tokens to feed: first all that every row has, then one at a time

        def finished(row: int) -> bool:
            return outputs[row][-1] == END or len(outputs[row]) > len(prefixes[row]) + limit

        while live := [i for i, row in enumerate(rows) if not finished(row)]:
            if (n := len(live)) < len(rows):  # the last live rows take the places of finished ones: little to copy
                order = [live.pop() if finished(rows[i]) else i for i in range(n)]
                moved = send([(i, j) for i, j in enumerate(order) if i != j], memory.bias.device).long().view(-1, 2)
                for kv in (*cache, *memory.kv):
                    kv[:, moved[:, 0]] = kv[:, moved[:, 1]]
                rows, cache = [rows[i] for i in order], [kv[:, :n] for kv in cache]
                memory = Memory([kv[:, :n] for kv in memory.kv], memory.bias[order])
            fed = [outputs[row][start:stop] for row in rows]
            hidden = self.decode(send(fed, memory.bias.device), memory, cache)[:, -1]
            if choosing := [i for i, row in enumerate(rows) if len(outputs[row]) == stop]:  # past their prefix
                best = self.logits(hidden[choosing]).max(-1).indices  # in bf16 on CPU, argmax takes five times as long
                for i, token in zip(choosing, best.tolist(), strict=True):
                    outputs[rows[i]].append(token)
            start, stop = stop, stop + 1
        return [[t for t in out[1 + len(prefix) :] if t != END] for out, prefix in zip(outputs, prefixes, strict=True)]
