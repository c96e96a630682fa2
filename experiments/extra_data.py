"""Data sets that only the experiments use. Importing this lists them in `data.DATASETS`."""

import re
from dataclasses import replace
from pathlib import Path

import data
from files import existing
from formats import NLI_LABELS, Dataset, Example, read_dataset, read_file


def esnli_more(data_dir: Path) -> Dataset:
    """esnli-small, and further rows of the training split that have a label but no highlight."""
    small = data.esnli_small(data_dir)
    path = data_dir / "esnli/train_sample_no_highlights.jsonl"
    more = read_file(existing(path) or path, NLI_LABELS)
    return replace(small, title="esnli-more", train=small.train + more)


def sst_texts(data_dir: Path) -> Dataset:
    """SST's sentences, without their labels."""
    sst = read_dataset(data_dir / "sst")
    splits = [[Example(row.texts) for row in rows] for rows in (sst.train, sst.val, sst.test)]
    return Dataset("sst-texts", (), *splits)


def movie_sentences(data_dir: Path) -> Dataset:
    """The test reviews have a sentence on each line."""
    lines = [*review.texts[0].splitlines() for review in data.DATASETS["movies"](data_dir).test]
    test = [Example((line.strip(),)) for line in lines if len(re.findall(r"\w\w+", line)) > 2]
    return Dataset("movie-sentences", (), [], [], test)


data.DATASETS["esnli-more"] = esnli_more
data.DATASETS["sst-texts"] = sst_texts
data.DATASETS["movie-sentences"] = movie_sentences
