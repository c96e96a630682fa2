"""The published data sets beside e-SNLI, each a function from the data folder to a `Dataset`.

docs/data.md credits them.
"""

import json
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from files import REDOWNLOAD, existing, fetch, notice, reading, unpacked
from formats.examples import NLI_LABELS, NON_ENTAILMENT, Dataset, Example
from formats.labels import read_file
from formats.sheets import json_records, open_text
from formats.splits import read_dataset

GITHUB = "https://raw.githubusercontent.com"

# Film reviews and CoS-E, by way of the ERASER benchmark -------------------------------------------

ERASER_URL = "https://www.eraserbenchmark.com/zipped"
MOVIES_SHA256 = "66e18d4e6c9df9e9f5544572b0bfe92a39673f74ecbfc3859b46cedb2f5b2dee"
COSE_URL = f"{GITHUB}/salesforce/cos-e/master/data/v1.11"
COSE_SHA256 = frozendict(
    train="4c0ccfd34243cf7af62b441643437769663edcb980b991487f766b97a547e9bd",
    dev="a8367c94901ba249e48bcec76eaff9e7b91cec0f0e4d94879975d7d1b952bc41",
)
SPAM = 10  # an explanation that is given for this many questions explains none


def eraser_dataset(folder: Path, member: str, checksum: str | None) -> Dataset:
    """Already unpacked in `folder`, or from its archive there."""
    if existing(folder / "train.jsonl"):
        return read_dataset(folder, published=True)
    name = f"{folder.name}.tar.gz"
    archive = fetch(f"{ERASER_URL}/{name}", folder / name, checksum)
    with unpacked(archive, member) as contents:
        return read_dataset(contents, published=True)


def movies(data_dir: Path) -> Dataset:
    """Whole film reviews."""
    return eraser_dataset(data_dir / "movies", "movies", MOVIES_SHA256)


def cose(data_dir: Path) -> Dataset:
    """Five-way multiple choice, on the paper's splits, with explanations from CoS-E's own files."""
    dataset = eraser_dataset(data_dir / "cose", "data/cose", None)
    said = {}
    for split, checksum in COSE_SHA256.items():
        name = f"cose_{split}_v1.11_processed.jsonl"
        path = fetch(f"{COSE_URL}/{name}", data_dir / "cose/v1.11" / name, checksum)
        with open_text(path) as file:
            for _, row in json_records(path, file):
                said[row["id"]] = row["explanation"]["open-ended"].strip()

    counts = Counter(map(str.lower, said.values()))
    kept = {name: (text,) for name, text in said.items() if text and counts[text.lower()] < SPAM}
    notice(
        f"cose: left out {len(said) - len(kept):,} duplicate explanations, "
        f"each given {SPAM} times or more"
    )
    for rows in (dataset.train, dataset.val, dataset.test):
        rows[:] = [replace(row, explanations=kept.get(row.ids[0], ())) for row in rows]
    return dataset


# HateXplain: is a post hateful, offensive or neither? ---------------------------------------------

HATEXPLAIN_URL = f"{GITHUB}/punyajoy/HateXplain/master/Data"
HATEXPLAIN_SHA256 = frozendict(
    dataset="63bb3340fee0ec469b09690d04cb68f7c187787dd8b83807f071892c084967fb",
    post_id_divisions="c2fb0d89862e7897b11ea3e9380753f15a793482b4b70ad0532dfb1212212835",
)
HATEXPLAIN_LABELS = ("hatespeech", "normal", "offensive")


def read_hatexplain(data_dir: Path, name: str) -> dict[str, Any]:
    path = data_dir / "hatexplain" / f"{name}.json"
    path = fetch(f"{HATEXPLAIN_URL}/{path.name}", path, HATEXPLAIN_SHA256[name])
    with reading(path, REDOWNLOAD), open_text(path) as file:
        return json.load(file)


def hatexplain_post(name: str, post: dict[str, Any]) -> Example:
    """It has the majority's label, and the words that anyone marked."""
    tokens = post["post_tokens"]
    votes = Counter(annotator["label"] for annotator in post["annotators"])
    if unknown := votes.keys() - HATEXPLAIN_LABELS:
        raise ValueError(f"the label {unknown.pop()!r} is unknown")
    label = HATEXPLAIN_LABELS.index(votes.most_common(1)[0][0])
    masks = [mask for mask in post["rationales"] if len(mask) == len(tokens)]
    marks = bytearray()
    for i, token in enumerate(tokens):  # a token may be blank, or have a space in it
        marks += bytes([any(mask[i] == 1 for mask in masks)] * len(token.split()))
    return Example((" ".join(tokens),), label, ids=(name,)).marked([marks])


def hatexplain(data_dir: Path) -> Dataset:
    """The authors' splits, which leave out the posts with no majority."""
    posts = read_hatexplain(data_dir, "dataset")
    names = read_hatexplain(data_dir, "post_id_divisions")
    with reading(data_dir / "hatexplain/post_id_divisions.json", REDOWNLOAD):
        splits = [list(names[split]) for split in ("train", "val", "test")]
    examples = {}
    misfits = 0
    for name in chain(*splits):
        with reading(f"{data_dir}/hatexplain/dataset.json, post {name}", REDOWNLOAD):
            post = posts[name]
            examples[name] = hatexplain_post(name, post)
        misfits += sum(len(mask) != len(post["post_tokens"]) for mask in post["rationales"])
    if misfits:
        notice(f"hatexplain: left out {misfits:,} highlights that are not as long as their post")
    rows = [[examples[name] for name in split] for split in splits]
    return Dataset("hatexplain", HATEXPLAIN_LABELS, *rows)


# Out of distribution, for runs trained on e-SNLI: test rows only ----------------------------------

MNLI_URL = "https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip"
MNLI_SHA256 = "049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822"
HANS_URL = f"{GITHUB}/tommccoy1/hans/master/heuristics_evaluation_set.txt"
HANS_SHA256 = "c55b62feef9913070e88f38938dc2492018c945ac81f70139346472494124e79"
CAD_COMMIT = "6f232a1d2a11462a30ce08fb4825b734ab30828e"
CAD_URL = f"{GITHUB}/acmi-lab/counterfactually-augmented-data/{CAD_COMMIT}/NLI"
CAD_SHA256 = frozendict(
    original="07154b31ea7cf1bb0ac33e37bec143b928edbf2c964a73988973e5c0fe039b07",
    revised_premise="808f4689dcfe71da62bc9395260fe45dd6f3771f0d867783dff913cb8d2fe7aa",
    revised_hypothesis="eff28a3c8c4a99150a81b36ad1c4840a9ea91ad0f488e514b1c143d12a4032b5",
)


def test_only(title: str, path: Path, labels: tuple[str, ...] = NLI_LABELS) -> Dataset:
    return Dataset(title, labels, [], [], read_file(path, labels))


def mnli(data_dir: Path) -> Dataset:
    """The matched validation rows, from Hugging Face's file if it is there."""
    if path := existing(data_dir / "mnli/validation_matched.jsonl"):
        return test_only("mnli", path)
    archive = fetch(MNLI_URL, data_dir / "mnli/multinli_1.0.zip", MNLI_SHA256)
    with unpacked(archive, "multinli_1.0/multinli_1.0_dev_matched.jsonl") as path:
        return test_only("mnli", path)


def hans(data_dir: Path) -> Dataset:
    """Pairs on which three shallow heuristics for entailment hold, or fail."""
    path = existing(data_dir / "hans/hans_evaluation_set.tsv")
    path = path or fetch(HANS_URL, data_dir / "hans/heuristics_evaluation_set.txt", HANS_SHA256)
    return test_only("hans", path, ("entailment", NON_ENTAILMENT))


def cad(data_dir: Path) -> Dataset:
    """400 SNLI pairs, each with two edits of either sentence that change the label."""
    test = []
    for part, checksum in CAD_SHA256.items():
        path = fetch(f"{CAD_URL}/{part}/test.tsv", data_dir / "cad" / part / "test.tsv", checksum)
        each = 1 if part == "original" else 2
        for i, example in enumerate(read_file(path, NLI_LABELS)):
            test.append(replace(example, subset=part, family=str(i // each)))
    return Dataset("cad", NLI_LABELS, [], [], test)
