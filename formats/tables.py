"""A table's row to an example: its columns, and its *marked* highlights."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from formats.examples import Example
from formats.sheets import Record

LABEL_COLUMNS = (
    "label gold_label labels class classification target sentiment answer category".split()
)
TEXT_COLUMNS = [  # the first that a file has
    names.split("+")
    for names in "premise+hypothesis sentence1+sentence2 sentence_1+sentence_2 text1+text2 text_1+text_2 text_a+text_b "
    "text+text_pair text+hypothesis question1+question2 question+sentence question+passage context+question "
    "question+text annotation_id+evidences text sentence review document question".split()
]


@cache
def needed_columns(names: tuple[str, ...], labelled: bool) -> list[str]:
    """A file's columns for the texts, then for the label if one is needed; none if any is missing."""
    texts = next((columns for columns in TEXT_COLUMNS if {*columns} <= {*names}), [])
    label = [name for name in LABEL_COLUMNS if name in names][:1] if labelled else []
    return texts + label if texts and (label or not labelled) else []


def cell(record: Record, *names: str) -> str:
    """The first of these columns that the row has, as text."""
    name = next(filter(record.__contains__, names), "\n")
    value = record.get(name)
    if isinstance(value, list | dict):
        raise TypeError(f"{name} is not text")
    return (
        "" if value is None or value != value else str(value)
    )  # NaN is how pandas writes an empty cell


# *word* or *a few words*. A star that touches a letter on its outside, or a space on its inside, is text.
MARKED = re.compile(r"(?<![\w*])\*(?!\))([^\s*]\S{0,200}?|[^\s*][^*]*[^\s*])\*(?![\w*])")


def strip_marks(marked: str) -> tuple[str, bytes]:
    """A text without its marks, and which of its words they touched."""
    parts = MARKED.split(marked)  # the odd ones were marked
    text = "".join(parts)
    if len(parts) == 1:
        return text, bytes(len(text.split()))
    inside = b"".join(
        bytes([i % 2]) * len(part) for i, part in enumerate(parts)
    )  # for each character
    return text, bytes(1 in inside[word.start() : word.end()] for word in re.finditer(r"\S+", text))


def parse_marks(text: str, marked_copies: Sequence[str]) -> bytes | None:
    """Which words of `text` any copy marks; None if the copies all hold other words."""
    words, union = text.split(), None
    for copy in marked_copies:
        if len(versions := copy.split()) == len(words):
            marks = [version == f"*{word}*" for word, version in zip(words, versions, strict=True)]
            if copy.count("*") != text.count("*") + 2 * sum(
                marks
            ):  # not word by word, as e-SNLI has them
                marks = [a or b == 1 for a, b in zip(marks, strip_marks(copy)[1], strict=True)]
            union = marks if union is None else [a or b for a, b in zip(union, marks, strict=True)]
    return bytes(union) if union is not None else None if marked_copies else bytes(len(words))


def table_example(record: Record, columns: Sequence[str]) -> Example:
    texts, marks = [], []
    for name in columns:
        # e-SNLI's *_Highlighted_* columns miscount double spaces, so only its marked copies are read.
        copies = [
            cell(record, key)
            for n in ("", "_1", "_2", "_3")
            if (key := f"{name}_marked{n}") in record
        ]
        text = cell(record, name)
        text, found = (
            (text, parse_marks(text, [*filter(str.strip, copies)])) if copies else strip_marks(text)
        )
        texts.append(text)
        marks.append(found)
    highlight = tuple(found for found in marks if found is not None)
    explanations = (
        cell(record, key) for n in ("", "_1", "_2", "_3") if (key := f"explanation{n}") in record
    )
    name = cell(record, "id", "pairid", "idx")
    return Example(
        tuple(texts),
        highlight=highlight if len(highlight) == len(texts) and any(map(any, highlight)) else None,
        choices=split_choices(record.get("choices")),
        explanations=tuple(filter(None, map(str.strip, explanations))),
        ids=(name,) if name else (),
        subset=cell(record, "heuristic"),
    )


def split_choices(query: Any) -> tuple[str, ...]:
    choices = (
        query.split("[sep]")
        if isinstance(query, str)
        else query["text"]
        if isinstance(query, dict)
        else query
    )
    return tuple(map(str.strip, choices)) if query else ()
