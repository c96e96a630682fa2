"""Examples to tensors: tokenize, truncate, group by length, pad.

Shapes: B examples, T tokens (word pieces and special tokens), W words, S sequences. S is B, except
in multiple choice, where an example has a sequence for each choice, which share its question.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from formats.examples import Example, Shape
from formats.tokenizer import FIRST, SECOND, Tokenizer
from hardware import send

# A token's "word" is the number of the word that it is a piece of, or -1 if it is part of none.
TOKEN = np.dtype([("id", "i4"), ("type", "i4"), ("word", "i4")])
POOL = 50  # batches sorted by length together: enough to pad little, few enough to stay shuffled


@dataclass(frozen=True)
class Schema:
    """What a run reads, and what it answers."""

    tokenizer: Tokenizer
    labels: tuple[str, ...]
    shape: Shape

    @property
    def outputs(self) -> int:
        """Logits for a sequence. In multiple choice each choice is rated on its own."""
        return 1 if self.shape.choices > 1 else len(self.labels)


@dataclass(frozen=True, slots=True)
class Row:
    """An example, tokenized. Its words are numbered straight through its texts."""

    example: Example
    tokens: np.ndarray  # of TOKEN: its sequences, end to end
    widths: tuple[int, ...]  # of those sequences
    lengths: tuple[int, ...]  # how many words of each text fit
    gold: np.ndarray  # (W,) bool: the human highlight, all False if there is none
    truncated: bool

    @property
    def size(self) -> int:
        """In tokens, once padded."""
        return len(self.widths) * max(self.widths)

    def by_text(self, values: np.ndarray, fill: float) -> list[np.ndarray]:
        """Values (W,) for the words that fit, to each whole text's, with `fill` for the others."""
        parts = np.split(values, np.cumsum(self.lengths)[:-1])
        if not self.truncated:
            return parts
        return [
            np.pad(part, (0, len(words) - len(part)), constant_values=fill)
            for part, words in zip(parts, self.example.words, strict=True)
        ]

    def untruncated(self, values: np.ndarray, fill: float) -> np.ndarray:
        return np.concat(self.by_text(values, fill)) if self.truncated else values


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    step: Sequence[Row]  # all the rows of the training step, of which this batch may be a part
    ids: Tensor  # (S, T)
    types: Tensor  # (S, T): which text of a pair a token is from
    word_index: Tensor  # (S, T): each token's word; -1 on special tokens, choices and padding
    mask: Tensor  # (S, T): False on padding
    words: Tensor  # (B, W): False on padding
    gold: Tensor  # (B, W): True where people highlighted the word
    labels: Tensor  # (B,)
    gate: Tensor | None = None  # (S, T), once words have been deleted: see refer.delete

    def columns(self) -> Tensor:
        """`word_index` for each example, (B, S / B * T), from 1. Column 0 takes what is no word."""
        return self.word_index.reshape(len(self.rows), -1) + 1

    def to_tokens(self, values: Tensor, fill: float) -> Tensor:
        """(B, W) to (S, T): each piece takes its word's value, and the other tokens `fill`."""
        return F.pad(values, (1, 0), value=fill).gather(1, self.columns()).view_as(self.mask)

    def to_words(self, values: Tensor, reduce: str = "mean") -> Tensor:
        """(S, T) to (B, W): the mean, or the "sum", over each word's pieces."""
        B, W = self.words.shape
        out = values.new_zeros(B, 1 + W)
        out = out.scatter_reduce(
            1, self.columns(), values.reshape(B, -1), reduce, include_self=False
        )
        return out[:, 1:]

    def to_classes(self, values: Tensor) -> Tensor:
        """(S, T, outputs) to (B, C, W), by the mean over each word's pieces.

        In multiple choice there is one output, and each class has a sequence of its own.
        """
        B, W = self.words.shape
        values = values.transpose(1, 2)  # (S, outputs, T)
        columns = (self.word_index + 1)[:, None].expand_as(values)
        out = values.new_zeros(*values.shape[:2], 1 + W)
        out = out.scatter_reduce(2, columns, values, "mean", include_self=False)
        return out.view(B, -1, 1 + W)[..., 1:]

    def take(self, examples: list[int]) -> Batch:
        """These examples, which may repeat, as a batch."""
        taken: Any = {
            name: value.unflatten(0, (len(self.rows), -1))[examples].flatten(0, 1)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, rows=[self.rows[i] for i in examples], **taken)


def encode(example: Example, tokenizer: Tokenizer, max_length: int) -> Row:
    layouts = tokenizer.layouts(example, max_length // 3)
    texts = [tokenizer.pieces(text, example.unspaced, max_length) for text in example.texts]
    spare = max_length - max(map(len, layouts))  # a layout already counts one token for each text
    truncated = tokenizer.truncate(texts, len(texts) + max(0, spare))
    lengths = tuple(map(len, texts))

    tokens: list[tuple[int, int, int]] = []
    widths = []
    numbered = {FIRST: (texts[0], 0), SECOND: (texts[-1], lengths[0])}  # with its first word's
    for layout in layouts:
        start = len(tokens)
        for token, kind in layout:
            if token in numbered:
                words = enumerate(*numbered[token])
                tokens += [(piece, kind, word) for word, pieces in words for piece in pieces]
            else:
                tokens.append((token, kind, -1))
        widths.append(len(tokens) - start)

    highlight = example.highlight or map(bytes, lengths)  # bytes(n) is n zeros
    marks = b"".join(marks[:n] for marks, n in zip(highlight, lengths, strict=True))
    gold = np.frombuffer(marks, bool)
    return Row(example, np.array(tokens, TOKEN), tuple(widths), lengths, gold, truncated)


def collate(rows: Sequence[Row], device: str = "cpu", step: Sequence[Row] = ()) -> Batch:
    """Pad rows into a batch. If they are part of a training step, `step` is all of its rows."""

    def pad(values: list[np.ndarray], lengths: list[int], fill: int = 0) -> tuple[Tensor, Tensor]:
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        padded = np.full(real.shape, fill)
        padded[real] = np.concatenate(values)
        return send(padded, device), send(real, device)

    widths = [*row.widths for row in rows]
    ids, mask = pad([row.tokens["id"] for row in rows], widths)
    types, _ = pad([row.tokens["type"] for row in rows], widths)
    word_index, _ = pad([row.tokens["word"] for row in rows], widths, fill=-1)
    gold, words = pad([row.gold for row in rows], [len(row.gold) for row in rows])
    labels = send([row.example.label for row in rows], device)
    return Batch(rows, step or rows, ids, types, word_index, mask, words, gold.bool(), labels)


def within_budget(rows: Sequence[Row], tokens: int) -> list[list[Row]]:
    """Cut rows, in order, into parts that pad to at most `tokens`. A longer row goes alone."""
    parts: list[list[Row]] = []
    width = 0
    for row in rows:
        width = max(width, row.size)
        if not parts or (len(parts[-1]) + 1) * width > tokens:
            parts.append([])
            width = row.size
        parts[-1].append(row)
    return parts


def by_length(rows: Sequence[Row], batch_size: int, rng: np.random.Generator) -> list[list[Row]]:
    """An epoch: every row once, in shuffled batches whose rows are of about equal length."""
    shuffled = [rows[i] for i in rng.permutation(len(rows)).tolist()]
    pools = batched(shuffled, POOL * batch_size)
    ordered = [*sorted(pool, key=lambda row: row.size) for pool in pools]
    starts = rng.permutation(range(0, len(rows), batch_size))
    return [ordered[start : start + batch_size] for start in starts]
