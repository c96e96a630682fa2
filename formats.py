"""Files to examples: a table of texts with *marked* highlights, or ERASER's format. docs/data.md describes both."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from files import UserError, cause, notice, reading
from sheets import Record, column, open_text, read_table, suffix

NLI_LABELS = ("entailment", "neutral", "contradiction")
NON_ENTAILMENT = "non-entailment"  # HANS's label. It is numbered after a run's three, and the last two both match it
NO_LABEL = -1


class Shape(NamedTuple):
    texts: int
    choices: int  # 1 is a lone query

    def __str__(self) -> str:
        choices = {0: "", 1: " and a query"}.get(self.choices, f" and {self.choices} choices")
        return ("1 text" if self.texts == 1 else f"{self.texts} texts") + choices


@dataclass(frozen=True, slots=True)
class Example:
    texts: tuple[str, ...]  # one text or a pair; their words are those of str.split()
    label: int = NO_LABEL  # an index into Dataset.labels
    highlight: tuple[bytes, ...] | None = None  # for each text, a 0 or 1 for each word
    choices: tuple[str, ...] = ()  # read after the text and never removed: one for each label, or a lone query
    explanations: tuple[str, ...] = ()  # in people's own words
    ids: tuple[str, ...] = ()  # its own name, then in ERASER's format each text's
    subset: str = ""  # accuracy is also given for each subset
    family: str = ""  # the same for an original and its edits

    @property
    def shape(self) -> Shape:
        return Shape(len(self.texts), len(self.choices))


@dataclass(frozen=True)
class Dataset:
    title: str  # what reports call it
    labels: tuple[str, ...]
    train: list[Example]
    val: list[Example]
    test: list[Example]


LABEL_COLUMNS = "label gold_label labels class classification target sentiment answer category".split()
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
    return "" if value is None or value != value else str(value)  # NaN is how pandas writes an empty cell


# *word* or *a few words*. A star that touches a letter on its outside, or a space on its inside, is text.
MARKED = re.compile(r"(?<![\w*])\*(?!\))([^\s*]\S{0,200}?|[^\s*][^*]*[^\s*])\*(?![\w*])")


def strip_marks(marked: str) -> tuple[str, bytes]:
    """A text without its marks, and which of its words they touched."""
    parts = MARKED.split(marked)  # the odd ones were marked
    text = "".join(parts)
    if len(parts) == 1:
        return text, bytes(len(text.split()))
    inside = b"".join(bytes([i % 2]) * len(part) for i, part in enumerate(parts))  # for each character
    return text, bytes(1 in inside[word.start() : word.end()] for word in re.finditer(r"\S+", text))


def parse_marks(text: str, marked_copies: Sequence[str]) -> bytes | None:
    """Which words of `text` any copy marks; None if the copies all hold other words."""
    words, union = text.split(), None
    for copy in marked_copies:
        if len(versions := copy.split()) == len(words):
            marks = [version == f"*{word}*" for word, version in zip(words, versions, strict=True)]
            if copy.count("*") != text.count("*") + 2 * sum(marks):  # not word by word, as e-SNLI has them
                marks = [a or b == 1 for a, b in zip(marks, strip_marks(copy)[1], strict=True)]
            union = marks if union is None else [a or b for a, b in zip(union, marks, strict=True)]
    return bytes(union) if union is not None else None if marked_copies else bytes(len(words))


def table_example(record: Record, columns: Sequence[str]) -> Example:
    texts, marks = [], []
    for name in columns:
        # e-SNLI's *_Highlighted_* columns miscount double spaces, so only its marked copies are read.
        copies = [cell(record, key) for n in ("", "_1", "_2", "_3") if (key := f"{name}_marked{n}") in record]
        text = cell(record, name)
        text, found = (text, parse_marks(text, [*filter(str.strip, copies)])) if copies else strip_marks(text)
        texts.append(text)
        marks.append(found)
    highlight = tuple(found for found in marks if found is not None)
    explanations = (cell(record, key) for n in ("", "_1", "_2", "_3") if (key := f"explanation{n}") in record)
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
    choices = query.split("[sep]") if isinstance(query, str) else query["text"] if isinstance(query, dict) else query
    return tuple(map(str.strip, choices)) if query else ()


def eraser_documents(folder: Path) -> dict[str, str | Path]:
    """Each document by its id: its text, or the file that holds it."""
    for path in folder.glob("docs.jsonl*"):
        rows = read_table(path, lambda names: ["docid"] * ({"docid", "document"} <= {*names}), "docid and document")
        return {record["docid"]: record["document"] for _, record in rows}
    if not (folder / "docs").is_dir():
        raise UserError(f"{folder}: its rows are in ERASER's format, but it has no docs.jsonl or docs folder")
    return {path.name: path for path in (folder / "docs").iterdir()}


def eraser_example(record: Record, documents: dict[str, str | Path]) -> Example:
    """A row whose evidences are groups of spans over its documents' words."""
    name, spans = record["annotation_id"], list(chain.from_iterable(record["evidences"] or []))
    pair = [f"{name}_premise", f"{name}_hypothesis"]
    own = [name] if name in documents else pair if pair[0] in documents else sorted({s["docid"] for s in spans})
    docids = record.get("docids") or own
    if missing := [docid for docid in docids or [name] if docid not in documents]:
        raise ValueError(f"no document is called {missing[0]!r}")
    texts = [text.read_text("utf-8-sig") if isinstance(text := documents[d], Path) else text for d in docids]
    marks = {docid: bytearray(len(text.split())) for docid, text in zip(docids, texts, strict=True)}
    for span in spans:
        start, end, words = int(span["start_token"]), int(span["end_token"]), marks[span["docid"]]
        if not 0 <= start <= end <= len(words):
            raise ValueError(f"an evidence spans words {start} to {end} of {len(words)}")
        words[start:end] = b"\1" * (end - start)
    highlight = tuple(map(bytes, marks.values())) if any(map(any, marks.values())) else None
    return Example(tuple(texts), NO_LABEL, highlight, split_choices(record.get("query")), ids=(name, *docids))


Line = tuple[int, str, Example]  # its number, its label as it was written, and the rest
SPLITS = {"train": "train(ing)?", "val": "val|valid|validation|dev", "test": "test"}
HELD_OUT = 0.1  # the share of a training file that stands in for a missing split


def read_lines(path: Path, labelled: bool) -> list[Line]:
    wanted = "a label column and " * labelled + "text, or premise and hypothesis"
    if suffix(path) == ".txt" and not labelled:
        with reading(path, "it must be UTF-8 text"), open_text(path) as file:  # a text, or two and a tab, a line
            rows = [(n, tuple(line.rstrip("\r\n").split("\t"))) for n, line in enumerate(file, 1) if line.strip()]
        if not rows or not needed_columns(tuple(map(column, rows[0][1])), False):  # unless it has a header
            return [(number, "", Example(texts)) for number, texts in rows]
    documents, lines, number = dict[str, str | Path](), [], 0
    try:
        for number, record in read_table(path, lambda names: needed_columns(names, labelled), wanted):
            if "evidences" in (columns := needed_columns(tuple(record), False)):
                example = eraser_example(record, documents := documents or eraser_documents(path.parent))
            else:
                example = table_example(record, columns)
            label = unicodedata.normalize("NFKC", cell(record, *LABEL_COLUMNS)).strip()
            lines.append((number, re.sub(r"(?<=\d)[.,]00?$|(?<=\w)\.$", "", label), example))  # "1.0" is 1, "bad." bad
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(f"{path}, line {number}: cannot be read ({cause(error)}); mend or remove the row") from error
    # A query that is the same in every row, like "What is the sentiment?", tells nothing.
    if len(lines) > 1 and len(lines[0][2].choices) == len({example.choices for _, _, example in lines}) == 1:
        return [(number, label, replace(example, choices=())) for number, label, example in lines]
    return lines


def label_set(lines: Sequence[Line]) -> tuple[str, ...]:
    """The labels of a training file, in any letter case, each in its most common spelling."""
    counts = Counter(label for _, label, _ in lines)
    labels = {label.casefold(): label for label, _ in reversed(counts.most_common()) if label}
    # "-" and -1 mean "no label", except on a scale: beside "+", beside 1 alone, or as common as a class beside 0 and 1.
    common = ({*labels} == {"-1", "0", "1"} or "-2" in labels) and counts["-1"] >= len(lines) / 20
    classes = {"-": "+" in labels, "-1": common or {*labels} in ({"-1", "1"}, {"-1", "+1"})}
    labels = {key: label for key, label in labels.items() if classes.get(key, True)}
    return NLI_LABELS if {*labels} == {*NLI_LABELS} else tuple(labels[key] for key in sorted(labels))


def label_numbers(labels: Sequence[str]) -> dict[str, int]:
    """From each way to write one of a run's labels, in lower case, to its number."""
    numbers = {"": NO_LABEL, "-": NO_LABEL, "-1": NO_LABEL}
    if tuple(labels) == NLI_LABELS:
        numbers |= {"0": 0, "1": 1, "2": 2} | dict.fromkeys((NON_ENTAILMENT, "non_entailment", "not_entailment"), 3)
    return numbers | {label.casefold(): number for number, label in enumerate(labels)}


def to_examples(path: Path, lines: Sequence[Line], labels: Sequence[str], labelled: bool = True) -> list[Example]:
    """Number the labels, and say which rows are left out. Unless `labelled`, none is, and labels are optional."""
    numbers, examples, skipped = label_numbers(labels), [], []
    for number, label, example in lines:
        whole = all(map(str.strip, example.texts))
        if label.casefold() not in numbers:
            raise UserError(f"{path}, line {number}: label {label[:40]!r} is none of {', '.join(labels)[:200]}")
        if not whole and not labelled:
            raise UserError(f"{path}, line {number}: a text is empty")
        if example.shape != (first := lines[0][2].shape):
            raise UserError(f"{path}, line {number}: {example.shape}, but the first has {first}")
        if whole and (numbers[label.casefold()] != NO_LABEL or not labelled):
            examples.append(replace(example, label=numbers[label.casefold()]))
        else:
            skipped.append(number)
    if not examples:
        raise UserError(f"{path}: no row has {'a label and ' * labelled}its text")
    if tuple(labels) == NLI_LABELS and any(label in ("0", "1", "2") for _, label, _ in lines):
        notice(f"{path}: reading the labels 0, 1, 2 as {', '.join(NLI_LABELS)}, as Hugging Face numbers them")
    if skipped:
        notice(f"{path}: skipped {len(skipped):,} rows with no text, or no label, - or -1 (first: line {skipped[0]})")
    if 0 < (bare := sum(example.highlight is None for example in examples)) < len(examples):
        notice(f"{path}: kept {bare:,} rows with no usable highlight")
    return examples


def read_file(path: Path, labels: Sequence[str], labelled: bool = True) -> list[Example]:
    return to_examples(path, read_lines(path, labelled), labels, labelled)


def split_files(folder: Path) -> dict[str, Path]:
    files = {}
    for split, names in SPLITS.items():
        pattern = rf"({names})\.(csv|tsv|txt|jsonl|ndjson|json)(\.gz)?"
        found = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name.lower()))
        if len(found) > 1:
            raise UserError(f"{folder}: both {found[0].name} and {found[1].name} could be the {split} rows; move one")
        if found:
            files[split] = found[0]
    return files


def read_dataset(path: Path, seed: int) -> Dataset:
    """One file, or a folder of train, val and test files. The splits that are missing are cut from train."""
    files = split_files(path) if path.is_dir() else {"train": path}
    if "train" not in files:
        raise UserError(f"{path}: has no train.csv, train.tsv or train.jsonl")
    lines = read_lines(files["train"], True)
    _, first = next(read_table(files["train"], lambda names: needed_columns(names, True), ""), (0, {}))
    labels, columns = label_set(lines), needed_columns((*first,), True)
    if len(first.keys() & {*LABEL_COLUMNS, *chain(*TEXT_COLUMNS)}) > len(columns):  # there was a choice
        notice(f"{files['train']}: reading the columns {', '.join(columns)}; rename them to have others read")
    if lines and (choices := lines[0][2].shape.choices) > 1:
        labels = tuple(chr(ord("A") + i) for i in range(choices))
    elif labels == ("0", "1", "2") and columns[0] == "premise":
        labels = NLI_LABELS
    splits: dict[str, Any] = {"train": to_examples(files["train"], lines, labels)}
    if not 2 <= len(labels) <= 1000:
        raise UserError(f"{files['train']}: has {len(labels):,} different labels; training needs from 2 to 1,000")
    total = len(splits["train"])
    for split in ("test", "val"):
        if split in files:
            splits[split] = read_file(files[split], labels)
        else:
            splits["train"], splits[split] = hold_out(files["train"], splits["train"], total, seed)
    return Dataset(path.name, labels, **splits)


def hold_out(path: Path, examples: list[Example], total: int, seed: int) -> list[list[Example]]:
    """Rows that share a first text stay together: a premise seen in training would flatter the test.

    The texts are taken in the order of their hashes, so a file that is sorted anew, or grows, keeps its test rows.
    """
    keys = [blake2b(ascii((seed, example.texts[0].casefold().split())).encode()).digest()[:8] for example in examples]
    last = sorted(keys)[min(math.ceil(HELD_OUT * total), len(keys)) - 1]
    if last == max(keys):
        raise UserError(f"{path}: too few different texts to split into train, val and test")
    return [[e for e, key in zip(examples, keys, strict=True) if (key <= last) == held] for held in (False, True)]
