"""An example and a data set, whatever file they came from."""

from dataclasses import dataclass
from typing import NamedTuple

NO_LABEL = -1
NLI_LABELS = ("entailment", "neutral", "contradiction")
# HANS's label. It is numbered after a run's three, and the last two of those both match it.
NON_ENTAILMENT = "non-entailment"


@dataclass(frozen=True, slots=True)
class Example:
    texts: tuple[str, ...]  # one text or a pair; their words are those of str.split()
    label: int = NO_LABEL  # an index into Dataset.labels
    highlight: tuple[bytes, ...] | None = None  # for each text, a 0 or 1 for each word
    choices: tuple[str, ...] = ()  # never removed: one for each label, or a lone query
    explanations: tuple[str, ...] = ()  # in people's own words
    ids: tuple[str, ...] = ()  # its own name, then in ERASER's format each text's
    subset: str = ""  # accuracy is also given for each subset
    family: str = ""  # the same for an original and its edits

    @property
    def shape(self) -> Shape:
        return Shape(len(self.texts), len(self.choices))


class Shape(NamedTuple):
    texts: int
    choices: int  # 1 is a lone query

    def __str__(self) -> str:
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
