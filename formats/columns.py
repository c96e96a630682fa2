"""Which columns of a table hold the texts, the label, the highlights and the id."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

# In each of these, the first that a file has is read.
TEXT_COLUMNS = tuple(
    tuple(names.split("+"))
    for names in """
    premise+hypothesis sentence1+sentence2 sentence_1+sentence_2 text1+text2 text_1+text_2
    text_a+text_b text+text_pair text+hypothesis question1+question2 question+sentence
    question+passage context+question question+text annotation_id+evidences
    text sentence review document question tokens
    """.split()
)
LABEL_COLUMNS = """
    label gold_label labels class classification target sentiment answer category
    """.split()
HIGHLIGHT_COLUMNS = "selected_text spans rationale rationales highlight highlights".split()
ID_COLUMNS = "id pairid idx row_id textid".split()


@dataclass(frozen=True)
class Rules:
    """How a run reads files."""

    # A run of format 1 or 2 keeps the classes, rows and words that it had. Its seed split its file.
    old_labels: tuple[str, ...] = ()
    seed: int = 0
    classes: tuple[str, ...] = ()  # of a --classifier. With them, rows need no labels
    required: tuple[str, ...] = ()  # the columns that this command's flags name
    reads_query: bool = False  # whether its training rows had queries that differ
    # The user's own names for the columns. They come before the usual ones.
    text_column: tuple[str, ...] = ()
    label_column: str = ""
    highlight_column: tuple[str, ...] = ()
    id_column: str = ""

    @property
    def old(self) -> bool:
        return bool(self.old_labels)


USUAL = Rules()


class Columns(NamedTuple):
    texts: tuple[str, ...] = ()
    label: str = ""
    id: str = ""
    highlights: tuple[str, ...] = ()
    highlights_named: bool = False  # by the user


@lru_cache
def column(name: Any) -> str:
    """In lower case, and with _ for a space."""
    return re.sub(r"[\s-]+", "_", str(name).strip("\ufeff").strip().lower())


@lru_cache
def choose(names: tuple[str, ...], rules: Rules, labelled: bool) -> Columns | None:
    """None if one that is needed is missing."""
    free = set(names)
    if not free.issuperset(map(column, rules.required)):
        return None

    def take(options: Iterable[Collection[str]]) -> tuple[str, ...]:
        """The first that the file has whole. No column serves twice."""
        for option in options:
            found = tuple(map(column, option))
            if any(found) and free.issuperset(found):
                free.difference_update(found)
                return found
        return ()

    texts = take([rules.text_column])
    label = take([[rules.label_column]])
    highlights = take([rules.highlight_column])
    name = take([[rules.id_column]])
    texts = texts or take(TEXT_COLUMNS)
    label = label or take(zip(LABEL_COLUMNS))
    name = name or take(zip(ID_COLUMNS))
    named = bool(highlights)
    if not named and not rules.old:
        highlights = take(zip(HIGHLIGHT_COLUMNS))
    if not texts or (labelled and not label):
        return None
    return Columns(texts, "".join(label), "".join(name), highlights, named)
