"""T5, an encoder and a decoder of text, for the public weights of t5-small and flan-T5.

Beside BERT (model.py): the norm comes before each part and only rescales, nothing has a bias, and
there are no position vectors. Each head adds to its logits a learnt number for the key's distance.

Raffel et al., "Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer",
2020.

Shapes: B examples, T input tokens, L output tokens, D width, H heads, d head width, V vocabulary.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hardware import Linear, attend, dropout, linear, send

START = 0  # also the padding
END = 1

type Sequences = list[list[int]]
type Cache = list[Tensor]  # each layer's keys and values, (2, B, H, tokens, d)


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


class Memory(NamedTuple):
    """The input, as the decoder reads it."""

    kv: Cache
    bias: Tensor  # (B, 1, 1, T): -inf on padding


class T5(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.dropout = 0.0  # a Method sets it
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.encoder = Stack(config, decoder=False)
        self.decoder = Stack(config, decoder=True)
        if not config.tied:
            self.head = Linear(config.width, config.vocab, bias=False)

    def encode(self, ids: Tensor, mask: Tensor) -> Memory:
        """ids: (B, T), or their vectors (B, T, D). mask: (B, T), False on padding."""
        padding = torch.where(mask, 0.0, -torch.inf)[:, None, None, :]
        bias = self.encoder.position_bias(0, mask.shape[1]) + padding
        x = ids if ids.is_floating_point() else self.tokens(ids)
        hidden = self.encoder(x, bias, self.dropout if self.training else 0, None, [])
        return Memory([block.cross.keys(hidden) for block in self.decoder.blocks], padding)

    def decode(self, ids: Tensor, memory: Memory, cache: Cache) -> Tensor:
        """Output ids (B, L) that follow those in `cache`, to hidden states (B, L, D)."""
        start = cache[0].shape[3] if cache else 0
        bias = self.decoder.position_bias(start, start + ids.shape[1])
        p = self.dropout if self.training else 0
        return self.decoder(self.tokens(ids), bias, p, memory, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.config.tied:
            return linear(hidden * self.config.width**-0.5, self.tokens.weight)
        return self.head(hidden)

    def log_likelihood(self, memory: Memory, prefixes: Sequences, outputs: Sequences) -> Tensor:
        """log p(output | input, prefix) for each output. An input may have several, in a row."""
        rows = []
        places = []  # only these go through the output layer, since V is large
        for i, (prefix, output) in enumerate(zip(prefixes, outputs, strict=True)):
            rows.append(torch.tensor([START, *prefix, *output]))
            places += [(i, len(prefix) + j) for j in range(len(output))]
        ids = send(pad_sequence(rows, batch_first=True), memory.bias.device)  # (B, 1 + L)
        row, column = send(places, ids.device).long().view(-1, 2).T
        hidden = self.decode(ids[:, :-1], memory, [])[row, column]
        losses = F.cross_entropy(self.logits(hidden), ids[row, column + 1], reduction="none")
        return -losses.new_zeros(ids.shape).index_put((row, column), losses).sum(1)

    @torch.no_grad()
    def generate(self, memory: Memory, prefixes: Sequences, limit: int) -> Sequences:
        """Greedily, what follows each row's prefix: up to END, which is left out, or `limit`."""
        if memory.bias.is_cpu:  # or `attend` would convert it at every step
            memory = Memory([kv.float().contiguous() for kv in memory.kv], memory.bias)
        texts = [[START, *prefix] for prefix in prefixes]
        live = list(range(len(texts)))  # the rows that are still being written
        cache: Cache = []
        start = 0
        stop = min(map(len, texts))  # first we feed all that every row has, then a token at a time
        while live:
            fed = send([texts[row][start:stop] for row in live], memory.bias.device)
            hidden = self.decode(fed, memory, cache)[:, -1]
            best = self.logits(hidden).max(-1).indices  # in bf16 on a CPU, argmax is 5 times slower
            going_on = []
            for i, (row, token) in enumerate(zip(live, best.tolist(), strict=True)):
                if len(texts[row]) == stop and token != END:  # past its prefix, so it chooses
                    texts[row].append(token)
                if stop < len(texts[row]) <= len(prefixes[row]) + limit:
                    going_on.append(i)

            if len(going_on) < len(live):  # finished rows leave the batch
                live = [live[i] for i in going_on]
                kept = send(going_on, fed.device).long()
                cache = [kv.index_select(1, kept) for kv in cache]
                memory = Memory([kv.index_select(1, kept) for kv in memory.kv], memory.bias[kept])
            start = stop
            stop += 1
        return [text[1 + len(prefix) :] for text, prefix in zip(texts, prefixes, strict=True)]


class Stack(nn.Module):
    """The encoder or the decoder."""

    def __init__(self, config: T5Config, decoder: bool) -> None:
        super().__init__()
        self.config = config
        self.causal = decoder
        self.relative = nn.Embedding(config.buckets, config.heads)  # all layers share it
        self.blocks: Any = nn.ModuleList()
        for _ in range(config.decoder_layers if decoder else config.layers):
            block = nn.ModuleDict(
                {"attention": Attention(config), "feed_forward": FeedForward(config)}
            )
            if decoder:
                block["cross"] = Attention(config)
            self.blocks.append(block)
        self.norm = nn.RMSNorm(config.width, config.eps)

    def forward(
        self, x: Tensor, bias: Tensor, p: float, memory: Memory | None, cache: Cache
    ) -> Tensor:
        """`cache` has the earlier tokens' keys and values, or nothing. These tokens' are added."""
        x = dropout(x, p)
        for i, block in enumerate(self.blocks):
            normed = block.attention.norm(x)
            kv = block.attention.keys(normed)
            if i < len(cache):
                cache[i] = torch.cat([cache[i], kv], dim=3)
            else:
                cache.append(kv)
            x = x + block.attention(normed, cache[i], bias, p)
            if memory:
                x = x + block.cross(block.cross.norm(x), memory.kv[i], memory.bias, p)
            x = x + block.feed_forward(x, p)
        return dropout(self.norm(x), p)

    def position_bias(self, start: int, stop: int) -> Tensor:
        """(1, H, stop - start, stop): for the queries from `start` on."""
        positions = torch.arange(stop, device=self.relative.weight.device)
        offset = positions - positions[start:, None]  # a key's position less its query's
        ahead = offset > 0

        # Near keys have a bucket each, and far ones share ever wider buckets. The encoder has
        # half of its buckets for the keys ahead, which the decoder never sees.
        buckets = self.config.buckets if self.causal else self.config.buckets // 2
        near = buckets // 2
        distance = offset.abs()
        depth = (distance.clamp(min=1) / near).log() / math.log(self.config.max_distance / near)
        far = near + (depth * (buckets - near)).long()
        bucket = torch.where(distance < near, distance, far.clamp(max=buckets - 1))
        if not self.causal:
            bucket = bucket + buckets * ahead
        bias = self.relative(bucket).permute(2, 0, 1)
        return bias.masked_fill(ahead & self.causal, -torch.inf)[None]


class Attention(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.heads = config.heads
        inner = config.heads * config.head_width
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.q = Linear(config.width, inner, bias=False)
        self.kv = Linear(config.width, 2 * inner, bias=False)
        self.o = Linear(inner, config.width, bias=False)

    def keys(self, x: Tensor) -> Tensor:
        """(B, T, D) to keys and values, (2, B, H, T, d)."""
        return self.kv(x).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, kv: Tensor, bias: Tensor, p: float) -> Tensor:
        _, B, H, _, d = kv.shape
        k, v = kv.unbind()
        # x may hold C outputs for each input: (B * C, L, D) is taken as C * L queries on it.
        q = self.q(x).view(B, -1, H, d).transpose(1, 2)  # (B, H, L, d)
        context = attend(q, k, v, bias, p, scale=1.0)  # T5 does not divide by sqrt(d)
        context = context.transpose(1, 2).reshape(*x.shape[:2], -1)
        return dropout(self.o(context), p)


class FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.gated = config.gated
        inner = 2 * config.hidden if config.gated else config.hidden
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.wi = Linear(config.width, inner, bias=False)
        self.wo = Linear(config.hidden, config.width, bias=False)

    def forward(self, x: Tensor, p: float) -> Tensor:
        x = self.wi(self.norm(x))
        if self.gated:
            gate, value = x.chunk(2, dim=-1)
            x = F.gelu(gate, approximate="tanh") * value
        else:
            x = x.relu_()
        return dropout(self.wo(dropout(x, p)), p)
