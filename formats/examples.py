"""An example and a data set, whatever file they came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, NamedTuple

from formats.words import find_words

LONGEST_TEXT = 1_000_000  # characters
NO_LABEL = -1
NLI_LABELS = ("entailment", "neutral", "contradiction")
# HANS's label. It is numbered after a run's three, and the last two of those both match it.
NON_ENTAILMENT = "non-entailment"


@dataclass(frozen=True, slots=True)
class Example:
    texts: tuple[str, ...]  # one text or a pair
    label: int = NO_LABEL  # an index into Dataset.labels
    highlight: tuple[bytes, ...] | None = None  # for each text, a 0 or 1 for each word
    choices: tuple[str, ...] = ()  # never removed: one for each label, or a lone query
    explanations: tuple[str, ...] = ()  # in people's own words
    ids: tuple[str, ...] = ()  # its own name, then in ERASER's format each text's
    subset: str = ""  # accuracy is also given for each subset
    family: str = ""  # the same for an original and its edits
    unspaced: bool = False  # whether it is split as formats/words.py says, and not by str.split()

    @property
    def shape(self) -> Shape:
        return Shape(len(self.texts), len(self.choices))

    @property
    def words(self) -> list[list[re.Match[str]]]:
        """Of each text."""
        return [find_words(text, self.unspaced) for text in self.texts]

    @property
    def is_empty(self) -> bool:
        return not all(map(str.strip, self.texts))

    @property
    def key(self) -> int:
        """The same for the same input, whatever its letter case, spacing, label or order of texts.

        Run folders hold these, so they must never change.
        """
        parts = sorted(" ".join(text.casefold().split()) for text in self.texts + self.choices)
        digest = blake2b("\n".join(parts).encode(errors="replace"), digest_size=7).digest()
        return int.from_bytes(digest)

    def marked(self, marks: Iterable[bytes | bytearray]) -> Example:
        """With this highlight, if it has a word in it."""
        highlight = tuple(map(bytes, marks))
        return replace(self, highlight=highlight) if any(map(any, highlight)) else self


def split_choices(choices: Any) -> tuple[str, ...]:
    """From "a [sep] b", a list, or CommonsenseQA's dict."""
    if isinstance(choices, dict):
        choices = choices["text"]
    if choices and isinstance(choices, str):
        choices = choices.split("[sep]")
    return tuple(map(str.strip, choices or ()))


class Shape(NamedTuple):
    texts: int  # 0 for a classifier that has no run, and reads what it is given
    choices: int  # 1 is a lone query

    def admits(self, other: Shape) -> bool:
        return self == other if self.texts else other.texts <= 2 and not other.choices

    def __str__(self) -> str:
        if not self.texts:
            return "1 text or 2"
        texts = "1 text" if self.texts == 1 else f"{self.texts} texts"
        choices = "a query" if self.choices == 1 else f"{self.choices} choices"
        return f"{texts} and {choices}" if self.choices else texts


@dataclass(frozen=True)
class Dataset:
    title: str  # what reports call it
    labels: tuple[str, ...]
    train: list[Example]
    val: list[Example]
    test: list[Example]
