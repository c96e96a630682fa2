"""The data sets: texts with a label, the words that people highlighted as its reason, and their explanations.

To add one, write a function from the data folder to a `Dataset`, and list it in `DATASETS`.
Users' own files need no code: formats.py reads them. docs/data.md credits each data set.
"""

import os
import random
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from files import UserError, existing, fetch, notice, unpacked
from formats import NLI_LABELS, NON_ENTAILMENT, Dataset, Example, label_numbers, read_dataset, read_file, split_files
from sheets import read_table

GITHUB = "https://raw.githubusercontent.com"
ERASER_URL = "https://www.eraserbenchmark.com/zipped"


def load_dataset(name: str, data_dir: str | None = None, seed: int = 0) -> Dataset:
    """A data set by its name or path. `seed` splits a lone file."""
    if name not in DATASETS:
        return read_dataset(users_path(name), seed)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanorefer"
    return DATASETS[name](Path(data_dir or os.environ.get("REFER_DATA") or cache).expanduser())


def load_test(name: str, labels: Sequence[str], data_dir: str | None = None, labelled: bool = True) -> list[Example]:
    """The test split of a named data set or a folder, or all of a file, with its labels numbered as in `labels`."""
    if name in DATASETS:
        return relabel(load_dataset("esnli-small" if name == "esnli" else name, data_dir), labels)  # one test file
    path = users_path(name)
    files = split_files(path) if path.is_dir() else {"test": path}
    if not (found := files.get("test") or files.get("val")):
        raise UserError(f"{path}: has no test.csv, test.tsv or test.jsonl; name the file itself")
    if "test" not in files:
        notice(f"{path} has no test file; using {found.name}")
    return read_file(found, labels, labelled)


def relabel(dataset: Dataset, labels: Sequence[str]) -> list[Example]:
    known = label_numbers(labels)
    if unknown := [label for label in dataset.labels if label.casefold() not in known]:
        raise UserError(f"{dataset.title}: label {unknown[0]!r} is none of the run's: {', '.join(labels)[:200]}")
    return [replace(example, label=known[dataset.labels[example.label].casefold()]) for example in dataset.test]


def users_path(name: str) -> Path:
    if not (path := Path(name).expanduser()).exists():
        raise UserError(f"{name} is no file or folder, and none of the data sets {', '.join(DATASETS)}")
    return path


def sample(examples: list[Example], size: int | None, seed: int) -> list[Example]:
    """At most `size` of the examples, drawn by `seed`, in their own order. A family is never broken up."""
    if size is None or size >= len(examples):
        return examples
    if families := sorted({example.family for example in examples} - {""}):
        chosen = set(random.Random(seed).sample(families, max(1, size * len(families) // len(examples))))
        return [example for example in examples if example.family in chosen]
    return [examples[i] for i in sorted(random.Random(seed).sample(range(len(examples)), size))]


# e-SNLI: does a premise entail, contradict or leave open a hypothesis?
ESNLI_URL = f"{GITHUB}/OanaMariaCamburu/e-SNLI/7b585a3f077fdea899780eb0473940522ae44a2e/dataset"
ESNLI_SHA256 = {
    "esnli_train_1.csv": "7311c7bc16ad9f6a9adcd116a62ef991e1803dc0d71e253ce66b975c2aba8ee5",
    "esnli_train_2.csv": "c8827fa2ba1ef5891f077d6fafbfc2fdb6cab1271968b74257e08d3b2b3cbacc",
    "esnli_dev.csv": "d7a656d196eea18fd827d6f5486b00f5d4cf469dbf13a252cc211495a186bcb4",
    "esnli_test.csv": "9269aa8075dbfed0fa8a5012eb2ac9c18a92be139671f05df897f69092592927",
}


def read_esnli(data_dir: Path, name: str) -> list[Example]:
    advice = ", or use --dataset esnli-small, which needs only the dev and test files (15 MB)" * ("train" in name)
    return read_file(fetch(f"{ESNLI_URL}/{name}", data_dir / "esnli" / name, ESNLI_SHA256[name], advice), NLI_LABELS)


def esnli(data_dir: Path) -> Dataset:
    """The official splits."""
    train_1, train_2, dev, test = (read_esnli(data_dir, name) for name in ESNLI_SHA256)
    return Dataset("esnli", NLI_LABELS, train_1 + train_2, dev, test)


def esnli_small(data_dir: Path) -> Dataset:
    """The official dev file, split about 90/10 into train and validation, and the official test file."""
    dev, test = (read_esnli(data_dir, f"esnli_{name}.csv") for name in ("dev", "test"))
    # By premise, since each recurs in about three rows; by hash, so that the split never varies.
    held = {e for e in dev if zlib.crc32(" ".join(e.texts[0].split()).encode()) % 10 == 0}
    return Dataset("esnli-small", NLI_LABELS, [e for e in dev if e not in held], [e for e in dev if e in held], test)


# Film reviews and CoS-E, by way of the ERASER benchmark
MOVIES_SHA256 = "66e18d4e6c9df9e9f5544572b0bfe92a39673f74ecbfc3859b46cedb2f5b2dee"
COSE_URL = f"{GITHUB}/salesforce/cos-e/master/data/v1.11"
COSE_SHA256 = {
    "cose_train_v1.11_processed.jsonl": "4c0ccfd34243cf7af62b441643437769663edcb980b991487f766b97a547e9bd",
    "cose_dev_v1.11_processed.jsonl": "a8367c94901ba249e48bcec76eaff9e7b91cec0f0e4d94879975d7d1b952bc41",
}
SPAM = 10  # an explanation that is given for this many questions explains none


def eraser_dataset(folder: Path, member: str, checksum: str | None) -> Dataset:
    """One of ERASER's data sets: already unpacked in `folder`, or from its archive there."""
    if existing(folder / "train.jsonl"):
        return read_dataset(folder, 0)
    name = f"{folder.name}.tar.gz"
    with unpacked(fetch(f"{ERASER_URL}/{name}", folder / name, checksum), member) as contents:
        return read_dataset(contents, 0)


def movies(data_dir: Path) -> Dataset:
    """Whole film reviews."""
    return eraser_dataset(data_dir / "movies", "movies", MOVIES_SHA256)


def cose(data_dir: Path) -> Dataset:
    """Five-way multiple choice, on the paper's splits. The free-text explanations come from CoS-E's own files."""
    dataset, said = eraser_dataset(data_dir / "cose", "data/cose", None), dict[str, str]()
    for name, checksum in COSE_SHA256.items():
        path = fetch(f"{COSE_URL}/{name}", data_dir / "cose" / "v1.11" / name, checksum)
        said |= {row["id"]: row["explanation"]["open-ended"].strip() for _, row in read_table(path, list, "keys")}
    counts = Counter(map(str.lower, said.values()))
    kept = {name: (text,) for name, text in said.items() if text and counts[text.lower()] < SPAM}
    notice(f"cose: left out {len(said) - len(kept):,} duplicate explanations, each given {SPAM} times or more")
    for split in (dataset.train, dataset.val, dataset.test):
        split[:] = [replace(example, explanations=kept.get(example.ids[0], ())) for example in split]
    return dataset


# Out of distribution, for runs trained on e-SNLI: test rows only
MNLI_URL = "https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip"
MNLI_SHA256 = "049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822"
HANS_URL = f"{GITHUB}/tommccoy1/hans/master/heuristics_evaluation_set.txt"
HANS_SHA256 = "c55b62feef9913070e88f38938dc2492018c945ac81f70139346472494124e79"
CAD_URL = f"{GITHUB}/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI"
CAD_SHA256 = {
    "original": "07154b31ea7cf1bb0ac33e37bec143b928edbf2c964a73988973e5c0fe039b07",
    "revised_premise": "808f4689dcfe71da62bc9395260fe45dd6f3771f0d867783dff913cb8d2fe7aa",
    "revised_hypothesis": "eff28a3c8c4a99150a81b36ad1c4840a9ea91ad0f488e514b1c143d12a4032b5",
}


def mnli(data_dir: Path) -> Dataset:
    """The matched validation rows, from Hugging Face's file if it is there."""
    if path := existing(data_dir / "mnli" / "validation_matched.jsonl"):
        return Dataset("mnli", NLI_LABELS, [], [], read_file(path, NLI_LABELS))
    archive = fetch(MNLI_URL, data_dir / "mnli" / "multinli_1.0.zip", MNLI_SHA256)
    with unpacked(archive, "multinli_1.0/multinli_1.0_dev_matched.jsonl") as path:
        return Dataset("mnli", NLI_LABELS, [], [], read_file(path, NLI_LABELS))


def hans(data_dir: Path) -> Dataset:
    """Pairs on which three shallow heuristics for entailment hold, or fail."""
    folder, labels = data_dir / "hans", ("entailment", NON_ENTAILMENT)
    path = existing(folder / "hans_evaluation_set.tsv") or fetch(HANS_URL, folder / Path(HANS_URL).name, HANS_SHA256)
    return Dataset("hans", labels, [], [], read_file(path, labels))


def cad(data_dir: Path) -> Dataset:
    """400 SNLI pairs, each with two edits of its premise and two of its hypothesis that change the label."""
    test = []
    for part, checksum in CAD_SHA256.items():
        path = fetch(f"{CAD_URL}/{part}/test.tsv", data_dir / "cad" / part / "test.tsv", checksum)
        each = 1 if part == "original" else 2
        test += [replace(e, subset=part, family=str(i // each)) for i, e in enumerate(read_file(path, NLI_LABELS))]
    return Dataset("cad", NLI_LABELS, [], [], test)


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
        states = (state, {0: state, 1: rng.choice(other), 2: opposite}[label])  # entailment, neutral, contradiction
        person = rng.choice(PEOPLE)
        texts = (sentence(f"the {rng.choice(LOOKS)} {person}", states[0]), sentence(f"the {person}", states[1]))
        highlight = tuple(bytes(word in states for word in text.split()) for text in texts)
        relation = ("is the same as", "says nothing about", "is the opposite of")[label]
        examples[texts] = Example(texts, label, highlight, explanations=(f"{states[0]} {relation} {states[1]}",))
    rows = list(examples.values())
    return Dataset("toy (synthetic)", NLI_LABELS, rows[:1280], rows[1280:1380], rows[1380:])


DATASETS: dict[str, Callable[[Path], Dataset]] = {
    load.__name__.replace("_", "-"): load for load in (toy, esnli_small, esnli, cose, movies, mnli, hans, cad)
}
