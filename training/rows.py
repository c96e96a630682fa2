"""From a run's settings to its model, and to the rows that it trains, validates and tests on."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import data
import pretrained
import runs
from files import UserError, notice, printable
from formats import NO_LABEL, Dataset, Example, Row
from formats.splits import count_overlap
from method import Method
from settings import Settings


def load(settings: Settings, folder: Path) -> tuple[Dataset, runs.Run]:
    """This comes before the folder is made, so that a failed download leaves none in the way."""
    resumed = (folder / runs.CHECKPOINT).exists()
    classes: tuple[str, ...] = ()
    if settings.classifier and resumed:
        classes = tuple(runs.describe(folder)[1]["labels"])
    elif settings.classifier:
        classes = pretrained.class_names(settings.classifier)
    rules = runs.rules(settings, vars(settings), classes)
    if 0 < len(rules.text_column) < len(rules.highlight_column):
        raise UserError("--highlight-column names more columns than --text-column")
    if rules.required and settings.dataset in data.DATASETS:
        raise UserError(f"{settings.dataset} has its own columns; leave out the --*-column flags")
    dataset = data.load_dataset(settings.dataset, settings.data_dir, rules)
    if not (dataset.train and dataset.val and dataset.test):
        raise UserError(
            f"{dataset.title} lacks train, val or test rows; to test a run on it, use score.py"
        )
    if settings.dataset in data.DATASETS:
        count_overlap(dataset.test, {example.key for example in dataset.train}, dataset.title)
    if resumed:
        return dataset, runs.rebuild(folder, settings)
    return dataset, runs.new(settings, dataset.labels, *dataset.train[0].shape)


def prepare(dataset: Dataset, split: str, run: runs.Run) -> list[Row]:
    """Sample and tokenize the "train", "val" or "test" split, and say what was left out."""
    settings = run.model.settings
    examples = getattr(dataset, split)
    if split == "train":
        flag = "--train-size"
        chosen = data.sample(examples, settings.train_size, settings.seed)
        chosen = keep_highlights(chosen, settings.highlights, settings.seed)
    else:
        flag = "--eval-size"
        chosen = data.sample(examples, settings.eval_size, 0)  # the same for every --seed

    line = f"{dataset.title} {split}: {len(chosen):,} rows"
    if len(chosen) < len(examples):
        line += f", a seeded sample of {len(examples):,} ({flag} {len(examples)} takes all)"
    counts = Counter(example.label for example in chosen if example.label != NO_LABEL)
    if split == "train" and settings.dataset not in data.DATASETS and counts:  # a typo shows here
        line += "; " + ", ".join(f"{name}: {counts[i]:,}" for i, name in enumerate(run.labels))
    print(printable(line[:600]))
    return run.encode(chosen, f"{dataset.title} {split}")


def keep_highlights(examples: list[Example], share: float, seed: int) -> list[Example]:
    """For one seed, a row that keeps its highlight in a smaller share also does in a larger one."""
    marked = [i for i, example in enumerate(examples) if example.highlight]
    kept = math.ceil(round(share * len(marked), 6))
    examples = examples.copy()
    for i in np.random.default_rng(seed).permutation(marked)[kept:]:
        examples[i] = replace(examples[i], highlight=None)
    return examples


def suit_to_rows(model: Method, rows: list[Row], title: str) -> Settings:
    """The settings to train with. It is an error if the rows lack what the method learns from."""
    settings = model.settings
    if model.writes and not any(row.example.explanations for row in rows):
        raise UserError(
            f"{title}: no training row has an explanation, "
            f"which --method {settings.method} learns from"
        )
    if not settings.plausibility or any(row.gold.any() for row in rows):
        return settings
    if model.defaults.get("plausibility") == 0:  # then the user asked for it
        raise UserError(f"{title}: no training row has a highlight; leave out --plausibility")
    notice(f"{title}: no training row has a highlight, so there is no plausibility loss")
    return replace(settings, plausibility=0.0)
