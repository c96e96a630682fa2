"""Labels as they were written, to a set of classes and to their numbers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from files import UserError, notice
from formats.columns import USUAL, Rules, choose, column
from formats.examples import NLI_LABELS, NO_LABEL, NON_ENTAILMENT, Example
from formats.tables import Line, Table, from_records, read_lines

MISSING = ("na", "n/a", "#n/a", "nan", "null")  # as R, spreadsheets and databases write no number


@lru_cache
def key(label: str) -> str:
    """The same for each way to write one label."""
    return re.sub(r"^\+(?=\d)", "", label.casefold().replace("\N{MINUS SIGN}", "-"))


def label_set(path: Path, table: Table) -> tuple[str, ...]:
    """The classes of a training file, each in its most common spelling."""
    if table.lines and (choices := table.lines[0].example.shape.choices) > 1:
        return tuple(chr(ord("A") + i) for i in range(choices))
    counts = Counter(line.label for line in table.lines if line.label)
    spellings = {key(label): label for label, _ in reversed(counts.most_common())}

    # SNLI writes "-" or -1 where its annotators did not agree. On a scale, those are classes.
    others = spellings.keys() - {"-", "-1", *MISSING}
    is_number = [bool(re.fullmatch(r"-?[\d.,]+", label)) for label in others]
    numbered_nli = others == {"0", "1", "2"} and "premise" in table.columns.texts
    if numbered_nli or others == set(NLI_LABELS):
        return NLI_LABELS
    if "+" not in others:
        spellings.pop("-", None)
    if not any(is_number):
        spellings.pop("-1", None)
    if all(is_number):  # among words, NA may be a class
        spellings = {name: spellings[name] for name in spellings.keys() - MISSING}

    for label in counts:
        parts = re.split(r"\s*[,;|]\s*", key(label))
        listed = len(parts) > 1 and others.issuperset(parts) and not re.fullmatch(r"\d+,\d+", label)
        if listed or re.fullmatch(r"\[.*\]|\(.*,.*\)|{.*}", label, re.DOTALL):
            number = next(line.number for line in table.lines if line.label == label)
            raise UserError(
                f"{path}, line {number}: the label {label[:40]} is a list, but a row has one "
                "label here; give each row one, or train a run for each label"
            )
    return tuple(spellings[name] for name in sorted(spellings))


def label_numbers(labels: Sequence[str]) -> dict[str, int]:
    """From the key of each way to write one of a run's labels to its number."""
    numbers = dict.fromkeys(["", "-", "-1", *MISSING], NO_LABEL)
    if tuple(map(key, labels)) == NLI_LABELS:
        numbers |= {"0": 0, "1": 1, "2": 2}
        numbers |= dict.fromkeys([NON_ENTAILMENT, "non_entailment", "not_entailment"], 3)
    return numbers | {key(label): number for number, label in enumerate(labels)}


def require_one_shape(path: Path, lines: list[Line]) -> None:
    for number, _, example in lines:
        if example.shape != (first := lines[0].example.shape):
            raise UserError(f"{path}, line {number}: {example.shape}, but the first has {first}")


def labelled_examples(path: Path, lines: list[Line], labels: Sequence[str]) -> list[Example]:
    """To train on or to score. A row with no label or no text is left out, and counted."""
    require_one_shape(path, lines)
    numbers = label_numbers(labels)
    examples = []
    skipped = []
    for number, label, example in lines:
        found = numbers.get(key(label))
        if found is None:
            raise UserError(
                f"{path}, line {number}: label {label[:40]!r} is none of {', '.join(labels)[:200]}"
            )
        if found == NO_LABEL or example.is_empty:
            skipped.append(number)
        else:
            examples.append(replace(example, label=found))
    if not examples:
        raise UserError(f"{path}: no row has a label and its text")

    if tuple(labels) == NLI_LABELS and any(line.label in ("0", "1", "2") for line in lines):
        notice(
            f"{path}: reading the labels 0, 1, 2 as {', '.join(NLI_LABELS)}, "
            "as Hugging Face numbers them"
        )
    if skipped:
        notice(
            f"{path}: skipped {len(skipped):,} rows with no text, or no label, - or -1 "
            f"(first: line {skipped[0]})"
        )
    bare = sum(example.highlight is None for example in examples)
    if 0 < bare < len(examples):
        notice(f"{path}: kept {bare:,} rows with no usable highlight")
    return examples


def classifier_numbers(labels: Sequence[str]) -> dict[str, int]:
    """As `label_numbers`, and a class may be given by its number where that is unambiguous."""
    numbers = label_numbers(labels)
    names = tuple(map(key, labels))
    reordered_nli = set(names) == set(NLI_LABELS) and names != NLI_LABELS
    if reordered_nli or any(name.lstrip("-").isdigit() for name in names):
        return numbers
    if names != NLI_LABELS:
        del numbers["-1"]  # a scale from -1 is not its numbering
    return numbers | {str(number): number for number in range(len(labels))}


def every_example(path: Path, table: Table, labels: Sequence[str], rules: Rules) -> list[Example]:
    """To explain: one for each row, named by its id or else its number from 1."""
    if not table.lines:
        raise UserError(f"{path}: no row has its text")
    require_one_shape(path, table.lines)
    numbers = classifier_numbers(labels) if rules.classes else label_numbers(labels)
    written = dict.fromkeys(line.label for line in table.lines)
    if unknown := [label for label in written if key(label) not in numbers]:
        notice(
            f"{path}: {table.columns.label} has {unknown[0][:40]!r}, which is none of the run's "
            "labels, so no gold labels are shown"
        )
        numbers = {}
    elif rules.classes and any(label.isdigit() and label not in labels for label in written):
        notice(f"{path}: reading the labels 0, 1, ... as {', '.join(labels)[:200]}")
    return [
        replace(example, label=numbers.get(key(label), NO_LABEL), ids=example.ids or (str(i),))
        for i, (_, label, example) in enumerate(table.lines, 1)
    ]


def read_file(
    path: Path, labels: Sequence[str], labelled: bool = True, rules: Rules = USUAL
) -> list[Example]:
    """If `labelled`, the rows to train on or to score. Otherwise every row, whatever it lacks."""
    needs_labels = labelled and not rules.classes
    table = read_lines(path, rules, needs_labels)
    if needs_labels:
        return labelled_examples(path, table.lines, labels)
    examples = every_example(path, table, labels, rules)
    kept = [example for example in examples if not (labelled and example.is_empty)]
    if not kept:
        raise UserError(f"{path}: no row has its text")
    if len(kept) < len(examples):
        notice(f"{path}: skipped {len(examples) - len(kept):,} rows with no text")
    return kept


def from_dicts(items: list, labels: Sequence[str], rules: Rules) -> list[Example]:
    """As `read_file` reads a file to explain."""
    source = Path("the input")
    records = []
    for i, item in enumerate(items):
        record = {column(name): item[name] for name in item} if isinstance(item, Mapping) else {}
        if not choose(tuple(record), rules, False):
            raise UserError(
                f"{source}, item {i}: has the columns {', '.join(record)[:300]}; "
                "pass its column of texts alone, or call it text"
            )
        records.append((i, record))
    return every_example(source, from_records(records, source, rules), labels, rules)
