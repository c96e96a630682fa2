"""A file or a folder to training, validation and test rows, of which the first are kept apart."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

from files import UserError, notice
from formats.columns import USUAL, Rules
from formats.examples import Dataset, Example
from formats.labels import label_set, labelled_examples, read_file
from formats.tables import read_lines

SPLITS = frozendict(train="train|training", val="val|valid|validation|dev", test="test|testing")
DATA_FILE = re.compile(r"(.+?)\.(csv|tsv|txt|jsonl|ndjson|json)(\.gz)?")
HELD_OUT = 0.1  # the share of a training file that stands in for a missing split


def split_files(folder: Path, exact: bool = False) -> dict[str, Path]:
    """A file is for a split if it has the split's name as a word of its own, or `exact`ly."""
    stems = {
        path: match[1]
        for path in sorted(folder.iterdir())
        if (match := DATA_FILE.fullmatch(path.name.lower())) and not path.name.startswith(".")
    }
    found = {}
    for split, names in SPLITS.items():
        pattern = names if exact else rf"(.*[^a-z])?({names})(set|data|[^a-z].*)?"
        found[split] = [path for path, stem in stems.items() if re.fullmatch(pattern, stem)]
    taken = [*paths for paths in found.values()]
    if len(set(taken)) < len(taken) or any(len(paths) > 1 for paths in found.values()):
        roles = [
            f"{split} could be {' or '.join(p.name for p in paths)}"
            for split, paths in found.items()
            if paths
        ]
        raise UserError(
            f"{folder}: {', '.join(roles)}; leave one file for each, by joining or moving"
        )
    others = [path.name for path, stem in stems.items() if path not in taken and stem != "docs"]
    if others and not exact:
        notice(
            f"{folder}: not reading {', '.join(others)[:200]}: no train, val or test in the name"
        )
    return {split: paths[0] for split, paths in found.items() if paths}


def read_dataset(path: Path, rules: Rules = USUAL, published: bool = False) -> Dataset:
    """One file, or a folder of train, val and test files. A missing split is cut from train."""
    as_they_are = published or rules.old
    files = split_files(path, exact=as_they_are) if path.is_dir() else {"train": path}
    if "train" not in files:
        raise UserError(f"{path}: has no train.csv, train.tsv or train.jsonl")
    source = files.pop("train")
    if labels := rules.classes:
        train = read_file(source, labels, rules=rules)
    else:
        table = read_lines(source, rules, labelled=True)
        labels = rules.old_labels or label_set(source, table)
        train = labelled_examples(source, table.lines, labels)
    if not 2 <= len(labels) <= 1000:
        raise UserError(
            f"{source}: has {len(labels):,} different labels; training needs from 2 to 1,000"
        )

    rules = replace(rules, reads_query=bool(train[0].choices))
    held = {split: read_file(file, labels, rules=rules) for split, file in files.items()}
    if missing := [split for split in ("test", "val") if split not in held]:
        cut = (
            hold_out_by_seed(train, missing, rules.seed) if rules.old else hold_out(train, missing)
        )
        train = cut.pop("train")
        if not train or not all(cut.values()):
            raise UserError(f"{source}: too few different texts to split into train, val and test")
        held |= cut
    if not as_they_are:
        trained = {example.key for example in train}
        for split in held:
            held[split] = without(held[split], trained, f"{files.get(split, source)}, {split}")
    return Dataset(path.name, labels, train, held["val"], held["test"])


def without(examples: list[Example], trained: Collection[int], source: str) -> list[Example]:
    """Those whose keys are not among the training rows'."""
    kept = [example for example in examples if example.key not in trained]
    if not kept:
        raise UserError(f"{source}: every row is also a training row, so none is left to score")
    if len(kept) < len(examples):
        notice(
            f"{source}: left out {len(examples) - len(kept):,} of {len(examples):,} rows, "
            "which the run also learns from"
        )
    return kept


def count_overlap(examples: list[Example], trained: Collection[int], source: str) -> None:
    """A published split stays as it is, so that its figures compare with other people's."""
    if repeats := sum(example.key in trained for example in examples):
        notice(f"{source}: {repeats:,} test rows repeat a training row, and stay as published")


def first_text(example: Example, seed: int = 0) -> bytes:
    """A hash. Rows that share one stay together: a premise from training flatters a test."""
    return blake2b(ascii((seed, example.texts[0].casefold().split())).encode()).digest()[:8]


def hold_out(examples: list[Example], splits: list[str]) -> dict[str, list[Example]]:
    """A tenth of each class's different first texts for each of `splits`, and the rest for "train".

    They are taken in the order of their hashes, so neither a seed nor the file's order matters.
    """
    hashes = list(map(first_text, examples))
    groups = defaultdict(list)
    for example, text in zip(examples, hashes, strict=True):
        groups[text].append(example)
    # A text with a great many rows would outweigh a held-out split, so it comes last.
    many = max(5, len(examples) / 50)
    ordered = sorted(groups, key=lambda text: (len(groups[text]) > many, text))
    by_class = defaultdict(list)
    for text in ordered:
        for label in {example.label for example in groups[text]}:
            by_class[label].append(text)

    place: dict[bytes, str] = {}
    for label in sorted(by_class, key=lambda label: (len(by_class[label]), label)):  # rarest first
        texts = by_class[label]
        free = [text for text in reversed(texts) if text not in place]
        quota = max(1, round(HELD_OUT * len(texts))) if len(texts) > len(splits) else 0
        for split in splits:
            taken = sum(place.get(text) == split for text in texts)
            for _ in range(min(quota - taken, len(free))):
                place[free.pop()] = split
        place |= dict.fromkeys(free, "train")
    for split in set(splits) - set(place.values()):  # no class has enough texts to spare one
        place[ordered[splits.index(split) % len(ordered)]] = split

    cut: dict[str, list[Example]] = {split: [] for split in ("train", *splits)}
    scored = set()
    for example, text in zip(examples, hashes, strict=True):
        split = place[text]
        if split == "train":
            cut[split].append(example)
        elif (example.key, example.label) not in scored:  # a repeated row is scored once
            scored.add((example.key, example.label))
            cut[split].append(example)
    return cut


def hold_out_by_seed(
    examples: list[Example], splits: list[str], seed: int
) -> dict[str, list[Example]]:
    """The splits of a run of format 1 or 2."""
    size = math.ceil(HELD_OUT * len(examples))
    cut = {}
    for split in splits:
        last = max(sorted(first_text(example, seed) for example in examples)[:size], default=b"")
        cut[split] = [example for example in examples if first_text(example, seed) <= last]
        examples = [example for example in examples if first_text(example, seed) > last]
    return cut | {"train": examples}
