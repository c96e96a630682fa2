"""Examples to tensors: tokenize, truncate, group by length, pad.

Shapes: B examples, T tokens (word pieces and special tokens), W words, S sequences. S is B, except in
multiple choice, where an example is one sequence for each choice and they share the question's words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from formats import Example, Shape
from hardware import send
from tokenizer import FIRST, SECOND, Tokenizer

POOL = 50  # batches sorted by length together: enough to leave little padding, few enough to stay shuffled


@dataclass(frozen=True)
class Schema:
    """What a run reads, and what it answers."""

    tokenizer: Tokenizer
    labels: tuple[str, ...]
    shape: Shape


@dataclass(frozen=True, slots=True)
class Row:
    """An example, tokenized. Its words are numbered straight through its texts."""

    example: Example
    tokens: np.ndarray  # (3, T): each token's id, type and word, which is -1 for a special token or a choice's
    widths: tuple[int, ...]  # of the sequences, which lie end to end in `tokens`
    lengths: tuple[int, ...]  # how many words of each text fit
    gold: np.ndarray  # (W,) bool: the human highlight, all False if there is none
    truncated: bool

    @property
    def size(self) -> int:
        """In tokens, once padded."""
        return len(self.widths) * max(self.widths)

    def by_text(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.lengths)[:-1])


def encode(example: Example, tokenizer: Tokenizer, max_length: int) -> Row:
    """Tokenize an example. While it is too long, its longest text loses its last word."""
    layouts = tokenizer.layouts(example, max_length // 3)
    room = max(len(example.texts), max_length - max(map(len, layouts)) + len(example.texts))
    texts = [tokenizer.pieces(text.split()[:max_length]) for text in example.texts]
    highlight = example.highlight or [bytes(len(text)) for text in texts]
    sizes = [sum(map(len, text)) for text in texts]
    truncated = sum(sizes) > room
    while sum(sizes) > room:
        longest = sizes.index(max(sizes))
        text = texts[longest]
        if len(text) > 1:
            sizes[longest] -= len(text.pop())
        else:  # a text keeps at least the start of its first word
            sizes[longest] = min(room, sizes[longest] - 1)
            text[0] = text[0][: sizes[longest]]

    lengths, tokens, widths = tuple(map(len, texts)), list[tuple[int, int, int]](), list[int]()
    slots = {FIRST: (texts[0], 0), SECOND: (texts[-1], lengths[0])}  # each text, and its first word's number
    for layout in layouts:
        for token, kind in layout:
            if token in slots:
                tokens += [(piece, kind, w) for w, pieces in enumerate(*slots[token]) for piece in pieces]
            else:
                tokens.append((token, kind, -1))
        widths.append(len(tokens) - sum(widths))
    gold = np.frombuffer(b"".join(marks[:n] for marks, n in zip(highlight, lengths, strict=True)), bool)
    return Row(example, np.array(tokens, np.int32).T, tuple(widths), lengths, gold, truncated)


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    ids: Tensor  # (S, T)
    types: Tensor  # (S, T) segment ids
    word: Tensor  # (S, T) each token's word; -1 on special tokens, choices and padding
    mask: Tensor  # (S, T) False on padding
    words: Tensor  # (B, W) False on padding
    gold: Tensor  # (B, W) bool: the human highlight
    labels: Tensor  # (B,)
    # Counts over the whole step, of which this batch may be a part: dividing by them, the parts' losses add up.
    examples: int
    rated_words: int  # the words of the rows that have a highlight
    gold_words: int
    gate: Tensor | None = None  # (S, T), once words have been deleted: see refer.delete

    def to_tokens(self, values: Tensor, fill: float) -> Tensor:
        """(B, W) to (S, T): each piece takes its word's value, and the other tokens `fill`."""
        return F.pad(values, (1, 0), value=fill).gather(1, self.word.reshape(len(values), -1) + 1).view_as(self.word)

    def to_words(self, values: Tensor, reduce: str = "mean") -> Tensor:
        """(S, T) to (B, W): the mean, or the "sum", over each word's pieces."""
        out = values.new_zeros(len(self.rows), 1 + self.words.shape[1])  # column 0 takes what is no word
        word, values = (x.reshape(len(out), -1) for x in (self.word + 1, values))
        return out.scatter_reduce(1, word, values, reduce, include_self=False)[:, 1:]

    def take(self, examples: list[int]) -> "Batch":
        """These examples, which may repeat, as a batch."""
        names, B = ("ids", "types", "word", "mask", "words", "gold", "labels"), len(self.rows)
        taken: Any = {name: getattr(self, name).unflatten(0, (B, -1))[examples].flatten(0, 1) for name in names}
        return replace(self, rows=[self.rows[i] for i in examples], gate=None, **taken)


def collate(rows: Sequence[Row], device: str = "cpu", step: Sequence[Row] = ()) -> Batch:
    """Pad rows into a batch. If they are part of a larger training step, `step` is all of its rows."""
    n_tokens = np.array([width for row in rows for width in row.widths])
    n_words = np.array([len(row.gold) for row in rows])
    mask = np.arange(n_tokens.max()) < n_tokens[:, None]
    words = np.arange(n_words.max()) < n_words[:, None]
    tokens, gold = np.zeros((3, *mask.shape), np.int64), np.zeros_like(words)
    tokens[2] = -1
    tokens[:, mask] = np.concatenate([row.tokens for row in rows], axis=1)
    gold[words] = np.concatenate([row.gold for row in rows])
    labels = np.array([row.example.label for row in rows], np.int64)
    tensors: Any = [send(array, device) for array in (*tokens, mask, words, gold, labels)]
    rated = [row.gold for row in step or rows if row.gold.any()]
    counts: Any = len(step or rows), sum(map(len, rated)), sum(int(marks.sum()) for marks in rated)
    return Batch(rows, *tensors, *counts)


def within_budget(rows: Sequence[Row], tokens: int) -> Iterator[list[Row]]:
    """Cut rows, in order, into parts that pad to at most `tokens` tokens. A longer row goes alone."""
    part: list[Row] = []
    width = 0
    for row in rows:
        width = max(width, row.size)
        if part and (len(part) + 1) * width > tokens:
            yield part
            part, width = [], row.size
        part.append(row)
    if part:
        yield part


def by_length(rows: Sequence[Row], batch_size: int, rng: np.random.Generator) -> list[list[Row]]:
    """An epoch: every row once, in shuffled batches whose rows are of about equal length."""
    lengths = np.array([row.size for row in rows])
    pools = np.split(rng.permutation(len(rows)), range(POOL * batch_size, len(rows), POOL * batch_size))
    order = np.concatenate([pool[lengths[pool].argsort(kind="stable")] for pool in pools])
    batches = np.split(order, range(batch_size, len(rows), batch_size))
    return [[rows[i] for i in batches[b]] for b in rng.permutation(len(batches))]
