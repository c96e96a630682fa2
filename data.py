"""The data: texts with a label, the words that people highlighted as its reason, and why.

    Example(("A dog runs.", "A cat sleeps."), label=2, highlight=(b"\\0\\1\\0", b"\\0\\1\\0"))

A highlight has a 0 or a 1 for each word of each text. To add a data set, write a function from the
data folder to a `Dataset`, and list it in `DATASETS`. Users' own files need no code: formats/ reads
them, and makes batches of any examples. docs/data.md credits each data set.
"""

import os
import random
import zlib
from dataclasses import replace
from pathlib import Path

from files import UserError, fetch, notice
from formats import (
    NLI_LABELS,
    NO_LABEL,
    Dataset,
    Example,
    published,
    read_dataset,
    read_file,
    split_files,
)
from formats.columns import USUAL, Rules
from formats.labels import key, label_numbers

# The toy data: start here -------------------------------------------------------------------------

OPPOSITES = (("happy", "sad"), ("hot", "cold"), ("awake", "asleep"))
PEOPLE = "baker doctor farmer pilot singer teacher sailor painter driver nurse".split()
LOOKS = "tall short young old famous clever quiet busy polite lucky".split()
PLACES = "at home|in town|at work|on board|by the river|near the market|outside|upstairs".split("|")
TIMES = "today|yesterday|on monday|last night|at noon|all day|this week|again".split("|")
RELATIONS = ("is the same as", "says nothing about", "is the opposite of")  # by label


def toy(_: Path) -> Dataset:
    """Synthetic pairs whose rationale is known: one word of each sentence decides the label.

    The same state twice is entailment, opposite states contradiction, and any others neutral.
    Every other word is drawn independently of the label.
    """
    rng = random.Random(0)

    def sentence(subject: str, state: str) -> str:
        phrases = [f"the {subject} was {state}", rng.choice(PLACES), rng.choice(TIMES)]
        return " ".join(rng.sample(phrases, 3))

    examples: dict[tuple, Example] = {}  # by text, so that no pair is in two splits
    while len(examples) < 1680:
        label = rng.randrange(3)
        pair, other_pair = rng.sample(OPPOSITES, 2)
        first, opposite = rng.sample(pair, 2)
        second = (first, rng.choice(other_pair), opposite)[label]
        person = rng.choice(PEOPLE)
        texts = sentence(f"{rng.choice(LOOKS)} {person}", first), sentence(person, second)
        marks = [[word in (first, second) for word in text.split()] for text in texts]
        highlight = tuple(map(bytes, marks))
        why = f"{first} {RELATIONS[label]} {second}"
        examples[texts] = Example(texts, label, highlight, explanations=(why,))
    rows = list(examples.values())
    return Dataset("toy (synthetic)", NLI_LABELS, rows[:1280], rows[1280:1380], rows[1380:])


# e-SNLI: does a premise entail, contradict or leave open a hypothesis? ----------------------------

ESNLI_COMMIT = "7b585a3f077fdea899780eb0473940522ae44a2e"
ESNLI_URL = f"{published.GITHUB}/OanaMariaCamburu/e-SNLI/{ESNLI_COMMIT}/dataset"
ESNLI_SHA256 = frozendict(
    train_1="7311c7bc16ad9f6a9adcd116a62ef991e1803dc0d71e253ce66b975c2aba8ee5",
    train_2="c8827fa2ba1ef5891f077d6fafbfc2fdb6cab1271968b74257e08d3b2b3cbacc",
    dev="d7a656d196eea18fd827d6f5486b00f5d4cf469dbf13a252cc211495a186bcb4",
    test="9269aa8075dbfed0fa8a5012eb2ac9c18a92be139671f05df897f69092592927",
)


def read_esnli(data_dir: Path, part: str, advice: str = "") -> list[Example]:
    name = f"esnli_{part}.csv"
    path = fetch(f"{ESNLI_URL}/{name}", data_dir / "esnli" / name, ESNLI_SHA256[part], advice)
    return read_file(path, NLI_LABELS)


def esnli(data_dir: Path) -> Dataset:
    """The official splits."""
    advice = ", or use --dataset esnli-small, which needs only the dev and test files (15 MB)"
    train = read_esnli(data_dir, "train_1", advice) + read_esnli(data_dir, "train_2", advice)
    val = read_esnli(data_dir, "dev")
    return Dataset("esnli", NLI_LABELS, train, val, read_esnli(data_dir, "test"))


def esnli_small(data_dir: Path) -> Dataset:
    """The official dev file, split about 90/10 into train and validation, and the test file."""
    dataset = Dataset("esnli-small", NLI_LABELS, [], [], read_esnli(data_dir, "test"))
    for example in read_esnli(data_dir, "dev"):
        # By premise, since each recurs in about three rows; by hash, so that it never varies.
        premise = " ".join(example.texts[0].split())
        split = dataset.train if zlib.crc32(premise.encode()) % 10 else dataset.val
        split.append(example)
    return dataset


DATASETS = {
    "toy": toy,
    "esnli-small": esnli_small,
    "esnli": esnli,
    "cose": published.cose,
    "movies": published.movies,
    "hatexplain": published.hatexplain,
    "mnli": published.mnli,
    "hans": published.hans,
    "cad": published.cad,
}


# By name or by path -------------------------------------------------------------------------------


def load_dataset(name: str, data_dir: str | None = None, rules: Rules = USUAL) -> Dataset:
    if name not in DATASETS:
        return read_dataset(users_path(name), rules)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nanorefer")
    folder = Path(data_dir or os.environ.get("REFER_DATA") or cache)
    dataset = DATASETS[name](folder.expanduser())
    return as_classes(dataset, rules.classes) if rules.classes else dataset


def load_test(
    name: str,
    labels: tuple[str, ...],
    data_dir: str | None = None,
    labelled: bool = True,  # or else every row is returned, whatever it lacks
    rules: Rules = USUAL,
) -> list[Example]:
    """A data set's or a folder's test split, or all of a file, numbered as in `labels`."""
    if name in DATASETS:
        name = "esnli-small" if name == "esnli" else name  # the same test file, and no others
        return relabel(load_dataset(name, data_dir, rules), labels)
    path = users_path(name)
    files = split_files(path) if path.is_dir() else {"test": path}
    if not (found := files.get("test") or files.get("val")):
        raise UserError(f"{path}: has no test.csv, test.tsv or test.jsonl; name the file itself")
    if "test" not in files:
        notice(f"{path} has no test file; using {found.name}")
    return read_file(found, labels, labelled, rules)


def relabel(dataset: Dataset, labels: tuple[str, ...]) -> list[Example]:
    """Its test rows, numbered as in a run's `labels`."""
    known = label_numbers(labels)
    for label in dataset.labels:
        if known.get(key(label), NO_LABEL) == NO_LABEL:
            raise UserError(
                f"{dataset.title}: label {label!r} is none of the run's: {', '.join(labels)[:200]}"
            )
    numbers = [known[key(label)] for label in dataset.labels]
    numbers.append(len(labels))  # see formats.NON_ENTAILMENT
    numbers.append(NO_LABEL)  # which is -1, so it finds itself here
    return [replace(example, label=numbers[example.label]) for example in dataset.test]


def as_classes(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    """For a --classifier, which can do without labels that are not its own."""
    splits = (dataset.train, dataset.val, dataset.test)
    if label_numbers(classes).keys() >= set(map(key, dataset.labels)):
        rows = [relabel(replace(dataset, test=split), classes) for split in splits]
    else:
        notice(f"{dataset.title}: its labels are not the classifier's, so they are not read")
        rows = [[replace(example, label=NO_LABEL) for example in split] for split in splits]
    return Dataset(dataset.title, classes, *rows)


def users_path(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(
            f"{name} is no file or folder, and none of the data sets {', '.join(DATASETS)}"
        )
    return path


def sample(examples: list[Example], size: int | None, seed: int) -> list[Example]:
    """At most `size` of the examples, in their own order. An original stays with its edits."""
    if size is None or size >= len(examples):
        return examples
    rng = random.Random(seed)
    if families := sorted({example.family for example in examples} - {""}):
        count = max(1, size * len(families) // len(examples))
        chosen = set(rng.sample(families, count))
        return [example for example in examples if example.family in chosen]
    return [examples[i] for i in sorted(rng.sample(range(len(examples)), size))]
