"""Examples to tensors: tokenize, truncate, group by length, pad.

Shapes: B examples, T tokens (word pieces and special tokens), W words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Example
from tokenizer import Tokenizer

POOL = 50  # batches sorted by length together: enough to leave little padding, few enough to stay shuffled


@dataclass(frozen=True, slots=True)
class Row:
    """An example, tokenized. Its words are numbered straight through its texts."""

    example: Example
    tokens: np.ndarray  # (3, T): each token's id, type and word; a special token's word is -1
    lengths: tuple[int, ...]  # how many words of each text fit
    gold: np.ndarray  # (W,) bool: the human highlight, all False if there is none
    truncated: bool


def encode(example: Example, tokenizer: Tokenizer, max_length: int) -> Row:
    """Tokenize an example. While it is too long, its longest text loses its last word."""
    markers, text_types = tokenizer.templates[len(example.texts)]
    room = max_length - sum(map(len, markers))
    texts = [tokenizer.pieces(text.split()) for text in example.texts]
    highlight = example.highlight or [bytes(len(text)) for text in texts]
    sizes = [sum(map(len, text)) for text in texts]
    truncated = sum(sizes) > room
    while sum(sizes) > room:
        longest = sizes.index(max(sizes))
        text = texts[longest]
        if len(text) > 1:
            sizes[longest] -= len(text.pop())
        else:  # a text keeps at least the start of its first word
            sizes[longest] -= 1
            text[0] = text[0][:-1]

    tokens = [(token, token_type, -1) for token, token_type in markers[0]]
    gold = b""
    for text, text_type, marks, closing in zip(texts, text_types, highlight, markers[1:], strict=True):
        tokens += [(piece, text_type, w) for w, pieces in enumerate(text, len(gold)) for piece in pieces]
        tokens += [(token, token_type, -1) for token, token_type in closing]
        gold += marks[: len(text)]
    return Row(example, np.array(tokens, np.int32).T, tuple(map(len, texts)), np.frombuffer(gold, bool), truncated)


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # (B, T)
    types: Tensor  # (B, T) segment ids
    word: Tensor  # (B, T) each token's word; -1 on special tokens and padding
    mask: Tensor  # (B, T) False on padding
    words: Tensor  # (B, W) False on padding
    gold: Tensor  # (B, W) bool: the human highlight
    labels: Tensor  # (B,)
    # Counts over the whole step, of which this batch may be a part: dividing by them, the parts' losses add up.
    examples: int
    rated_words: int  # the words of the rows that have a highlight
    gold_words: int

    def to_tokens(self, values: Tensor, fill: float) -> Tensor:
        """(B, W) to (B, T): each piece takes its word's value, and the other tokens `fill`."""
        return F.pad(values, (1, 0), value=fill).gather(1, self.word + 1)

    def to_words(self, values: Tensor) -> Tensor:
        """(B, T) to (B, W): the mean over each word's pieces."""
        out = values.new_zeros(len(values), 1 + self.words.shape[1])  # column 0 takes what is no word
        return out.scatter_reduce(1, self.word + 1, values, "mean", include_self=False)[:, 1:]


def collate(rows: Sequence[Row], device: str = "cpu", step: Sequence[Row] = ()) -> Batch:
    """Pad rows into a batch. If they are part of a larger training step, `step` is all of its rows."""
    n_tokens = np.array([row.tokens.shape[1] for row in rows])
    n_words = np.array([len(row.gold) for row in rows])
    mask = np.arange(n_tokens.max()) < n_tokens[:, None]
    words = np.arange(n_words.max()) < n_words[:, None]
    tokens, gold = np.zeros((3, *mask.shape), np.int64), np.zeros_like(words)
    tokens[2] = -1
    tokens[:, mask] = np.concatenate([row.tokens for row in rows], axis=1)
    gold[words] = np.concatenate([row.gold for row in rows])
    labels = np.array([row.example.label for row in rows], np.int64)
    ids, types, word = tokens
    arrays = {"ids": ids, "types": types, "word": word, "mask": mask, "words": words, "gold": gold, "labels": labels}
    rated = [row.gold for row in step or rows if row.gold.any()]
    return Batch(
        **{name: torch.from_numpy(array).to(device) for name, array in arrays.items()},
        examples=len(step or rows),
        rated_words=sum(map(len, rated)),
        gold_words=sum(int(marks.sum()) for marks in rated),
    )


def within_budget(rows: Sequence[Row], tokens: int) -> Iterator[list[Row]]:
    """Cut rows, in order, into parts that pad to at most `tokens` tokens. A longer row goes alone."""
    part: list[Row] = []
    width = 0
    for row in rows:
        width = max(width, row.tokens.shape[1])
        if part and (len(part) + 1) * width > tokens:
            yield part
            part, width = [], row.tokens.shape[1]
        part.append(row)
    yield part


def by_length(rows: Sequence[Row], batch_size: int, rng: np.random.Generator) -> list[list[Row]]:
    """An epoch: every row once, in shuffled batches whose rows are of about equal length."""
    lengths = np.array([row.tokens.shape[1] for row in rows])
    pools = np.split(rng.permutation(len(rows)), range(POOL * batch_size, len(rows), POOL * batch_size))
    order = np.concatenate([pool[lengths[pool].argsort(kind="stable")] for pool in pools])
    batches = np.split(order, range(batch_size, len(rows), batch_size))
    return [[rows[i] for i in batches[b]] for b in rng.permutation(len(batches))]
