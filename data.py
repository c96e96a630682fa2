"""The data sets: texts with a label and the words that people highlighted as its reason.

To add one, write a function from the data folder to a `Dataset`, and list it in `DATASETS`.

e-SNLI: Camburu et al., "e-SNLI: Natural Language Inference with Natural Language Explanations", 2018.
Movies: Zaidan et al. 2007, by way of DeYoung et al., "ERASER", 2020.
"""

import json
import os
import random
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from files import UserError, fetch, read_table, reading


@dataclass(frozen=True, slots=True)
class Example:
    texts: tuple[str, ...]  # one text or a pair; their words are those of str.split()
    label: int  # an index into Dataset.labels
    highlight: tuple[bytes, ...] | None = None  # for each text, a 0 or 1 for each word


@dataclass(frozen=True)
class Dataset:
    title: str  # what reports call it
    labels: tuple[str, ...]
    train: list[Example]
    val: list[Example]
    test: list[Example]


NLI_LABELS = ("entailment", "neutral", "contradiction")


def load_dataset(name: str, data_dir: str | None = None) -> Dataset:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanorefer"
    return DATASETS[name](Path(data_dir or os.environ.get("REFER_DATA") or cache).expanduser())


def sample(examples: list[Example], size: int | None, seed: int) -> list[Example]:
    """At most `size` of the examples, drawn by `seed`, in their own order."""
    if size is None or size >= len(examples):
        return examples
    return [examples[i] for i in sorted(random.Random(seed).sample(range(len(examples)), size))]


# e-SNLI ----------------------------------------------------------------------------------------

ESNLI_URL = "https://raw.githubusercontent.com/OanaMariaCamburu/e-SNLI/7b585a3f077fdea899780eb0473940522ae44a2e/dataset"
ESNLI_SHA256 = {
    "esnli_train_1.csv": "7311c7bc16ad9f6a9adcd116a62ef991e1803dc0d71e253ce66b975c2aba8ee5",
    "esnli_train_2.csv": "c8827fa2ba1ef5891f077d6fafbfc2fdb6cab1271968b74257e08d3b2b3cbacc",
    "esnli_dev.csv": "d7a656d196eea18fd827d6f5486b00f5d4cf469dbf13a252cc211495a186bcb4",
    "esnli_test.csv": "9269aa8075dbfed0fa8a5012eb2ac9c18a92be139671f05df897f69092592927",
}


def esnli(data_dir: Path) -> Dataset:
    """The official splits."""
    advice = ", or use --dataset esnli-small, which needs only the dev and test files (15 MB)"
    paths = [fetch_esnli(data_dir, name, advice) for name in ESNLI_SHA256]
    train_1, train_2, dev, test = map(read_esnli, paths)
    return Dataset("esnli", NLI_LABELS, train_1 + train_2, dev, test)


def esnli_small(data_dir: Path) -> Dataset:
    """The official dev file, split about 90/10 into train and validation, and the official test file."""
    dev, test = (read_esnli(fetch_esnli(data_dir, name)) for name in ("esnli_dev.csv", "esnli_test.csv"))
    train: list[Example] = []
    val: list[Example] = []
    for example in dev:
        # By premise, since each recurs in about three rows; by hash, so that the split never varies.
        (val if zlib.crc32(example.texts[0].encode()) % 10 == 0 else train).append(example)
    return Dataset("esnli-small", NLI_LABELS, train, val, test)


def fetch_esnli(data_dir: Path, name: str, advice: str = "") -> Path:
    return fetch(f"{ESNLI_URL}/{name}", data_dir / "esnli" / name, ESNLI_SHA256[name], advice)


def read_esnli(path: Path) -> list[Example]:
    """Read a file in e-SNLI's columns. The highlight is the union over its annotators."""
    examples, skipped, bare = [], 0, 0
    columns = ("gold_label", "sentence1", "sentence2", "sentence1_marked_1", "sentence2_marked_1")
    for line, row in read_table(path, columns):
        label = row["gold_label"].strip().lower()
        texts = (" ".join(row["sentence1"].split()), " ".join(row["sentence2"].split()))
        if label in ("", "-") or not all(texts):  # "-": SNLI's annotators did not agree
            skipped += 1
            continue
        if label not in NLI_LABELS:
            raise UserError(f"{path}, line {line}: label {label[:40]!r} is none of {', '.join(NLI_LABELS)}")
        # The *_Highlighted_* columns miscount double spaces, so only the marked texts are read.
        marks = [
            parse_marks(text, [row[key] for a in "123" if row.get(key := f"sentence{s}_marked_{a}")])
            for s, text in enumerate(texts, 1)
        ]
        highlight = tuple(m for m in marks if m is not None)
        usable = len(highlight) == len(texts) and any(map(any, highlight))
        bare += not usable
        examples.append(Example(texts, NLI_LABELS.index(label), highlight if usable else None))
    if not examples:
        raise UserError(f"{path}: no row has a label and two sentences")
    if skipped or bare:
        print(
            f"{path}: skipped {skipped:,} rows with no label or sentence; kept {bare:,} with no usable highlight",
            file=sys.stderr,
        )
    return examples


def parse_marks(text: str, marked_copies: Sequence[str]) -> bytes | None:
    """Which words of `text` any copy writes as *word*; None if the copies all hold other words."""
    words = text.split()
    copies = [copy for copy in map(str.split, marked_copies) if len(copy) == len(words)]
    if not copies:
        return None if marked_copies else bytes(len(words))
    return bytes([f"*{word}*" in versions for word, *versions in zip(words, *copies, strict=True)])


# Movie reviews ---------------------------------------------------------------------------------

MOVIES_URL = "https://www.eraserbenchmark.com/zipped/movies.tar.gz"
MOVIES_SHA256 = "66e18d4e6c9df9e9f5544572b0bfe92a39673f74ecbfc3859b46cedb2f5b2dee"


def movies(data_dir: Path) -> Dataset:
    """Whole reviews, with ERASER's splits and highlights. The archive is read in place, never unpacked."""
    path, labels = fetch(MOVIES_URL, data_dir / "movies" / "movies.tar.gz", MOVIES_SHA256), ("NEG", "POS")
    with reading(path, "delete it to download it again"), tarfile.open(path) as archive:
        files = {
            entry.name: file.read() for entry in archive if entry.isfile() and (file := archive.extractfile(entry))
        }

    def read_split(name: str) -> Iterator[Example]:
        with reading(path / name, "delete the archive to download it again"):
            lines = files[name].splitlines()
        for number, line in enumerate(lines, 1):
            if line.strip():
                with reading(f"{path / name}, line {number}", "delete the archive to download it again"):
                    row = json.loads(line)
                    words = files[f"movies/docs/{row['annotation_id']}"].decode().split()
                    example = eraser_example(row, words, labels)
                yield example

    return Dataset("movies", labels, *(list(read_split(f"movies/{split}.jsonl")) for split in ("train", "val", "test")))


def eraser_example(row: dict[str, Any], words: list[str], labels: Sequence[str]) -> Example:
    """A row in ERASER's format, whose evidences are groups of spans over its document's words."""
    marks = bytearray(len(words))
    for span in chain.from_iterable(row["evidences"]):
        for i in range(span["start_token"], span["end_token"]):
            marks[i] = 1
    return Example((" ".join(words),), labels.index(row["classification"]), (bytes(marks),) if any(marks) else None)


# Toy data --------------------------------------------------------------------------------------

OPPOSITES = [("happy", "sad"), ("hot", "cold"), ("awake", "asleep")]
PEOPLE = "baker doctor farmer pilot singer teacher sailor painter driver nurse".split()
LOOKS = "tall short young old famous clever quiet busy polite lucky".split()
PLACES = "at home|in town|at work|on board|by the river|near the market|outside|upstairs".split("|")
TIMES = "today|yesterday|on monday|last night|at noon|all day|this week|again".split("|")


def toy(_: Path) -> Dataset:
    """Synthetic pairs whose rationale is known: one word of each sentence decides the label.

    The same state twice is entailment, opposite states contradiction, and any others neutral.
    Every other word is drawn independently of the label.
    """
    rng = random.Random(0)

    def sentence(subject: str, state: str) -> str:
        phrases = [f"{subject} was {state}", rng.choice(PLACES), rng.choice(TIMES)]
        return " ".join(rng.sample(phrases, 3))

    examples: dict[tuple[str, ...], Example] = {}  # by text, so that no pair is in two splits
    while len(examples) < 1680:
        label = rng.randrange(3)
        pair, other = rng.sample(OPPOSITES, 2)
        state, opposite = rng.sample(pair, 2)
        states = (state, (state, rng.choice(other), opposite)[label])
        person = rng.choice(PEOPLE)
        texts = (sentence(f"the {rng.choice(LOOKS)} {person}", states[0]), sentence(f"the {person}", states[1]))
        highlight = tuple(bytes(word in states for word in text.split()) for text in texts)
        examples[texts] = Example(texts, label, highlight)
    rows = list(examples.values())
    return Dataset("toy (synthetic)", NLI_LABELS, rows[:1280], rows[1280:1380], rows[1380:])


DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "toy": toy,
    "esnli-small": esnli_small,
    "esnli": esnli,
    "movies": movies,
}
