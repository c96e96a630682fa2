"""A file or a folder to labelled examples, and to train, validation and test splits."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any

from files import UserError, cause, notice, reading
from formats.eraser import eraser_documents, eraser_example
from formats.examples import NLI_LABELS, NO_LABEL, NON_ENTAILMENT, Dataset, Example
from formats.sheets import column, open_text, read_table, suffix
from formats.tables import LABEL_COLUMNS, TEXT_COLUMNS, cell, needed_columns, table_example

type Line = tuple[int, str, Example]  # its number, its label as it was written, and the rest
SPLITS = {"train": "train(ing)?", "val": "val|valid|validation|dev", "test": "test"}
HELD_OUT = 0.1  # the share of a training file that stands in for a missing split


def read_lines(path: Path, labelled: bool) -> list[Line]:
    wanted = "a label column and " * labelled + "text, or premise and hypothesis"
    if suffix(path) == ".txt" and not labelled:
        with (
            reading(path, "it must be UTF-8 text"),
            open_text(path) as file,
        ):  # a text, or two and a tab, a line
            rows = [
                (n, tuple(line.rstrip("\r\n").split("\t")))
                for n, line in enumerate(file, 1)
                if line.strip()
            ]
        if not rows or not needed_columns(
            tuple(map(column, rows[0][1])), False
        ):  # unless it has a header
            return [(number, "", Example(texts)) for number, texts in rows]
    documents, lines, number = dict[str, str | Path](), [], 0
    try:
        for number, record in read_table(
            path, lambda names: needed_columns(names, labelled), wanted
        ):
            if "evidences" in (columns := needed_columns(tuple(record), False)):
                example = eraser_example(
                    record, documents := documents or eraser_documents(path.parent)
                )
            else:
                example = table_example(record, columns)
            label = unicodedata.normalize("NFKC", cell(record, *LABEL_COLUMNS)).strip()
            lines.append(
                (number, re.sub(r"(?<=\d)[.,]00?$|(?<=\w)\.$", "", label), example)
            )  # "1.0" is 1, "bad." bad
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(
            f"{path}, line {number}: cannot be read ({cause(error)}); mend or remove the row"
        ) from error
    # A query that is the same in every row, like "What is the sentiment?", tells nothing.
    if (
        len(lines) > 1
        and len(lines[0][2].choices) == len({example.choices for _, _, example in lines}) == 1
    ):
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
    return (
        NLI_LABELS if {*labels} == {*NLI_LABELS} else tuple(labels[key] for key in sorted(labels))
    )


def label_numbers(labels: Sequence[str]) -> dict[str, int]:
    """From each way to write one of a run's labels, in lower case, to its number."""
    numbers = {"": NO_LABEL, "-": NO_LABEL, "-1": NO_LABEL}
    if tuple(labels) == NLI_LABELS:
        numbers |= {"0": 0, "1": 1, "2": 2} | dict.fromkeys(
            (NON_ENTAILMENT, "non_entailment", "not_entailment"), 3
        )
    return numbers | {label.casefold(): number for number, label in enumerate(labels)}


def to_examples(
    path: Path, lines: Sequence[Line], labels: Sequence[str], labelled: bool = True
) -> list[Example]:
    """Number the labels, and say which rows are left out. Unless `labelled`, none is, and labels are optional."""
    numbers, examples, skipped = label_numbers(labels), [], []
    for number, label, example in lines:
        whole = all(map(str.strip, example.texts))
        if label.casefold() not in numbers:
            raise UserError(
                f"{path}, line {number}: label {label[:40]!r} is none of {', '.join(labels)[:200]}"
            )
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
        notice(
            f"{path}: reading the labels 0, 1, 2 as {', '.join(NLI_LABELS)}, as Hugging Face numbers them"
        )
    if skipped:
        notice(
            f"{path}: skipped {len(skipped):,} rows with no text, or no label, - or -1 (first: line {skipped[0]})"
        )
    if 0 < (bare := sum(example.highlight is None for example in examples)) < len(examples):
        notice(f"{path}: kept {bare:,} rows with no usable highlight")
    return examples


def read_file(path: Path, labels: Sequence[str], labelled: bool = True) -> list[Example]:
    return to_examples(path, read_lines(path, labelled), labels, labelled)


def split_files(folder: Path) -> dict[str, Path]:
    files = {}
    for split, names in SPLITS.items():
        pattern = rf"({names})\.(csv|tsv|txt|jsonl|ndjson|json)(\.gz)?"
        found = sorted(
            path for path in folder.iterdir() if re.fullmatch(pattern, path.name.lower())
        )
        if len(found) > 1:
            raise UserError(
                f"{folder}: both {found[0].name} and {found[1].name} could be the {split} rows; move one"
            )
        if found:
            files[split] = found[0]
    return files


def read_dataset(path: Path, seed: int) -> Dataset:
    """One file, or a folder of train, val and test files. The splits that are missing are cut from train."""
    files = split_files(path) if path.is_dir() else {"train": path}
    if "train" not in files:
        raise UserError(f"{path}: has no train.csv, train.tsv or train.jsonl")
    lines = read_lines(files["train"], True)
    _, first = next(
        read_table(files["train"], lambda names: needed_columns(names, True), ""), (0, {})
    )
    labels, columns = label_set(lines), needed_columns((*first,), True)
    if len(first.keys() & {*LABEL_COLUMNS, *chain(*TEXT_COLUMNS)}) > len(
        columns
    ):  # there was a choice
        notice(
            f"{files['train']}: reading the columns {', '.join(columns)}; rename them to have others read"
        )
    if lines and (choices := lines[0][2].shape.choices) > 1:
        labels = tuple(chr(ord("A") + i) for i in range(choices))
    elif labels == ("0", "1", "2") and columns[0] == "premise":
        labels = NLI_LABELS
    splits: dict[str, Any] = {"train": to_examples(files["train"], lines, labels)}
    if not 2 <= len(labels) <= 1000:
        raise UserError(
            f"{files['train']}: has {len(labels):,} different labels; training needs from 2 to 1,000"
        )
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
    keys = [
        blake2b(ascii((seed, example.texts[0].casefold().split())).encode()).digest()[:8]
        for example in examples
    ]
    last = sorted(keys)[min(math.ceil(HELD_OUT * total), len(keys)) - 1]
    if last == max(keys):
        raise UserError(f"{path}: too few different texts to split into train, val and test")
    return [
        [e for e, key in zip(examples, keys, strict=True) if (key <= last) == held]
        for held in (False, True)
    ]
