"""A table's records to examples. docs/data.md describes the columns."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from files import UserError, cause, notice
from formats import eraser
from formats.columns import (
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    Columns,
    Rules,
    choose,
    column,
)
from formats.examples import LONGEST_TEXT, Example, split_choices
from formats.highlights import parse_highlight, parse_marks, strip_marks, unpack
from formats.sheets import Record, open_text, read_table, suffix
from formats.words import find_words, has_unspaced

EMPTY = ("None", "nan", "<NA>", "[]")


class Line(NamedTuple):
    number: int
    label: str  # as it was written
    example: Example  # the rest of it


class Table(NamedTuple):
    lines: list[Line]
    columns: Columns


def read_lines(path: Path, rules: Rules, labelled: bool) -> Table:
    if suffix(path) == ".txt" and not labelled:  # a text, or two and a tab, on each line
        with open_text(path) as file:
            rows = [(n, line.rstrip("\r\n").split("\t")) for n, line in enumerate(file, 1)]
        rows = [(n, texts) for n, texts in rows if "".join(texts).strip()]
        if not rows or not choose(tuple(map(column, rows[0][1])), rules, False):  # no header
            lines = [Line(n, "", from_texts(texts, rules)) for n, texts in rows]
            return Table(lines, Columns())

    wanted = "text, or premise and hypothesis"
    if labelled:
        wanted = f"a label column and {wanted}"
    if rules.required:
        wanted = f"{' and '.join(rules.required)}, among {wanted}"
    return from_records(
        read_table(path, lambda names: choose(names, rules, labelled), wanted), path, rules
    )


def from_texts(texts: Iterable[str], rules: Rules, **more: Any) -> Example:
    texts = tuple(texts)
    unspaced = not rules.old and any(map(has_unspaced, texts))
    return Example(texts, unspaced=unspaced, **more)


def from_records(records: Iterable[tuple[int, Record]], path: Path, rules: Rules) -> Table:
    lines: list[Line] = []
    columns = Columns()
    documents: eraser.Documents = {}
    starrable = []  # the lines whose highlight, if they have one, can only be in their text
    misfits = []
    for number, record in records:
        columns = choose(tuple(record), rules, False) or columns
        try:
            if "evidences" in columns.texts:
                documents = documents or eraser.read_documents(path.parent)
                example = eraser.make_example(record, documents)
            else:
                example = make_example(record, columns, rules)
                try:
                    marks = read_highlight(record, columns, example)
                    if marks is None:
                        starrable.append(len(lines))
                    else:
                        example = example.marked(marks)
                except ValueError:
                    misfits.append(number)
            label = str(cell(record, columns.label)) if columns.label else ""
            lines.append(Line(number, clean_label(label), example))
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise UserError(
                f"{path}, line {number}: cannot be read ({cause(error)}); mend or remove the row"
            ) from error
        if len(lines) == 1:
            announce(record, columns, path)

    # A column that only has the usual name may hold something else, such as reasons in prose.
    if columns.highlights and not columns.highlights_named and len(misfits) > len(lines) / 2:
        notice(f"{path}: most of {columns.highlights[0]} is not in the texts, so it is not read")
        lines = [line._replace(example=replace(line.example, highlight=None)) for line in lines]
        starrable = list(range(len(lines)))
        misfits = []
    if misfits:
        notice(
            f"{path}: kept {len(misfits):,} rows without their highlight, "
            f"which does not fit the text (first: line {misfits[0]})"
        )
    read_stars(lines, starrable, path, rules)

    # A query that is the same in every training row, like "What is the sentiment?", tells nothing.
    queries = {line.example.choices for line in lines}
    if len(queries) == 1 and len(queries.pop()) == 1 and not rules.reads_query:
        lines = [line._replace(example=replace(line.example, choices=())) for line in lines]
    return Table(lines, columns)


def announce(record: Record, columns: Columns, path: Path) -> None:
    """Where there was a choice of columns, say which were taken."""
    taken = [*columns.texts, columns.label]
    if record.keys() & {*LABEL_COLUMNS, *(*names for names in TEXT_COLUMNS)} - set(taken):
        notice(
            f"{path}: reading the columns {', '.join(filter(None, taken))}; "
            "--text-column and --label-column name others"
        )


def cell(record: Record, name: str) -> Any:
    """Its value, or "" for an empty one, which pandas has as NaN or NA."""
    value = record.get(name, "")
    return value if isinstance(value, str) or str(value) not in EMPTY else ""


def text_cell(record: Record, name: str) -> str:
    value = cell(record, name)
    if isinstance(value, (list, dict)):
        raise TypeError(f"{name} is not text")
    return str(value)


def tokens_in(record: Record, name: str) -> list[str]:
    value = unpack(record.get(name))
    is_tokens = isinstance(value, list) and all(isinstance(token, str) for token in value)
    return value if is_tokens else []


@lru_cache
def clean_label(label: str) -> str:
    label = unicodedata.normalize("NFKC", label).strip()
    return re.sub(r"(?<=\d)[.,]00?$|(?<=\w)\.$", "", label)  # "1.0" is 1, and "bad." is bad


def by_annotator(record: Record, name: str) -> list[str]:
    """The cells of `name`, `name_1`, `name_2` and `name_3`, as far as there are any."""
    return [text_cell(record, each).strip() for each in numbered(name) if each in record]


@lru_cache
def numbered(name: str) -> tuple[str, ...]:
    return name, f"{name}_1", f"{name}_2", f"{name}_3"


def make_example(record: Record, columns: Columns, rules: Rules) -> Example:
    texts = []
    for name in columns.texts:
        tokens = [] if rules.old else tokens_in(record, name)
        texts.append(" ".join(tokens) or text_cell(record, name))
        if len(texts[-1]) > LONGEST_TEXT:
            raise ValueError(f"{name} has over {LONGEST_TEXT:,} characters")
    name = text_cell(record, columns.id) if columns.id else ""
    choices = cell(record, "choices")
    return from_texts(
        texts,
        rules,
        choices=split_choices(choices if rules.old else unpack(choices)),
        explanations=tuple(filter(None, by_annotator(record, "explanation"))),
        ids=(name,) if name else (),
        subset=text_cell(record, "heuristic"),
    )


def read_highlight(record: Record, columns: Columns, example: Example) -> list[bytes] | None:
    """For each text, from the highlight columns or its *marked* copies.

    None if there are neither.
    """
    texts = example.texts
    # e-SNLI's *_Highlighted_* columns miscount double spaces, so only its marked copies are read.
    copies = [by_annotator(record, f"{name}_marked") for name in columns.texts]
    if any(copies) and not columns.highlights_named:
        return [
            parse_marks(text, list(filter(None, versions)), example.unspaced)
            for text, versions in zip(texts, copies, strict=True)
        ]
    if not columns.highlights:
        return None

    # One column for a pair covers both of its texts, as if a space joined them.
    wholes = texts if len(columns.highlights) == len(texts) else [" ".join(texts)]
    marks = b""
    for i, (name, text) in enumerate(zip(columns.highlights, wholes, strict=True)):
        value = cell(record, name)
        if not (isinstance(value, str) and value in text):
            value = unpack(value)
        # A list of 0 and 1 is over the file's tokens, if it has them, or else over words.
        tokens = tokens_in(record, "tokens") or tokens_in(record, columns.texts[i])
        words = [word[0] for word in find_words(text, example.unspaced)]
        marks += parse_highlight(value, text, [tokens, words, text.split()], example.unspaced)
    ends = accumulate((len(find_words(text, example.unspaced)) for text in texts), initial=0)
    return [marks[start:end] for start, end in pairwise(ends)]


def read_stars(lines: list[Line], starrable: list[int], path: Path, rules: Rules) -> None:
    """People type *stars* for emphasis too.

    So they mark highlights only where most rows have them.
    """
    starred = {}
    for i in starrable:
        example = lines[i].example
        if any("*" in text for text in example.texts):
            texts, marks = zip(
                *(strip_marks(text, example.unspaced) for text in example.texts), strict=True
            )
            if any(map(any, marks)):
                starred[i] = replace(example, texts=texts, highlight=marks)
    if len(starred) > len(lines) / 2 or rules.old:
        for i, example in starred.items():
            lines[i] = lines[i]._replace(example=example)
    elif starred:
        notice(
            f"{path}: only {len(starred):,} of {len(lines):,} rows have *stars*, so they are read "
            "as text; if they are highlights, put the starred copies in a text_marked column"
        )
