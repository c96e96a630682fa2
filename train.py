"""Train REFER or a baseline, keep the weights that validate best, and score them on the test rows.

python train.py                          # synthetic data, a minute or two
python train.py --dataset esnli-small    # real data, a few minutes on a laptop
python train.py --dataset esnli-small --resume
python train.py --dataset my_reviews.csv --method sgt
torchrun --nproc_per_node 4 train.py --dataset esnli
"""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import data
import ranks
import report
import runs
import scoring
from baselines import METHODS
from batches import Row
from explanation import Explanation, page
from files import UserError, command, notice, printable, reading, write_json, write_text
from loop import fit
from settings import Settings, add_flags

PAGE_ROWS = 50


def prepare(dataset: data.Dataset, split: str, run: runs.Run) -> list[Row]:
    """Sample and tokenize the "train", "val" or "test" split, and say what was left out."""
    settings, examples = run.model.settings, getattr(dataset, split)
    if split != "train":
        chosen = data.sample(examples, settings.eval_size, 0)  # whatever their seeds, runs are scored on the same rows
    else:
        chosen = data.sample(examples, settings.train_size, settings.seed)
        # For one seed, the rows that keep their highlight in a smaller share also do in a larger one.
        marked = np.random.default_rng(settings.seed).permutation([i for i, e in enumerate(chosen) if e.highlight])
        bare = set(marked[math.ceil(round(settings.highlights * len(marked), 6)) :].tolist())
        chosen = [replace(example, highlight=None) if i in bare else example for i, example in enumerate(chosen)]
    line = f"{dataset.title} {split}: {len(chosen):,} rows"
    if len(chosen) < len(examples):
        lift = "--train-size" if split == "train" else "--eval-size"
        line += f", a seeded sample of {len(examples):,} ({lift} {len(examples)} takes all)"
    if split == "train" and settings.dataset not in data.DATASETS:  # so that a mistyped label shows
        counts = np.bincount([example.label for example in chosen], minlength=len(run.labels))
        line += "; " + ", ".join(f"{label}: {n:,}" for label, n in zip(run.labels, counts, strict=False))[:500]
    print(printable(line), flush=True)
    return run.encode(chosen, f"{dataset.title} {split}")


def train(settings: Settings, folder: Path, resume: bool = False) -> None:
    """Train and test one run."""
    print(f"preset {settings.preset}: {settings.encoder} on {settings.device} in {settings.dtype}", flush=True)
    if resume and (folder / runs.METRICS).exists():
        with reading(folder / runs.METRICS, runs.RESTORE):
            results = json.loads((folder / runs.METRICS).read_bytes())
            table = report.table(results["dataset"], settings.method, results["test"], settings.k)
        runs.tidy(folder)
        print(f"{folder} has already finished\n\n{table}")
        return

    started = resume and (folder / runs.CHECKPOINT).exists()
    if not ranks.MAIN:
        ranks.gather([])  # under torchrun, the other processes wait here until the main one has downloaded
    dataset = data.load_dataset(settings.dataset, settings.data_dir, settings.seed)
    if not (dataset.train and dataset.val and dataset.test):
        raise UserError(f"{dataset.title} lacks train, val or test rows; to test a run on it, use score.py")
    run = runs.rebuild(folder, settings) if started else runs.new(settings, dataset.labels, *dataset.train[0].shape)
    if ranks.MAIN:
        ranks.gather([])  # it has: let them go on
    train_rows, val_rows, test_rows = (prepare(dataset, split, run) for split in ("train", "val", "test"))
    model, title = run.model, dataset.title
    if model.writes and not any(row.example.explanations for row in train_rows):
        raise UserError(f"{title}: no training row has an explanation, which --method {settings.method} learns from")
    if unguided := settings.plausibility and not any(row.gold.any() for row in train_rows):
        if model.defaults.get("plausibility") == 0:
            raise UserError(f"{title}: no training row has a highlight; leave out --plausibility")
        notice(f"{title}: no training row has a highlight, so there is no plausibility loss")

    with runs.claim(folder, run, resume):  # only now, so that a failed download leaves no folder in the way
        print(f"writing to {folder}", flush=True)
        model.settings = replace(settings, plausibility=0.0) if unguided else settings
        training = fit(model, train_rows, val_rows, folder)
        predictions = scoring.test(model, test_rows, scoring.pick_explainers(model))
        figures = scoring.score(model, predictions)
        drawn = np.random.default_rng(0).permutation(len(predictions))[:PAGE_ROWS]  # by seed, not the best ones
        shown = [Explanation(predictions[i], run.labels, settings.k) for i in drawn]
        if ranks.MAIN:
            write_text(folder / runs.PAGE, page(f"{settings.method} on {title}: {len(shown)} test rows", shown))
            write_json(folder / runs.METRICS, {"dataset": title, "train": training, "test": figures})
            runs.tidy(folder)

    print(f"trained in {training['seconds']:.0f} s, {training['examples_per_second']:.1f} examples a second\n")
    print(report.table(title, settings.method, figures, settings.k))
    print(*(f"\n{example.text(limit=100)}" for example in shown[:3]), f"\nmore in {folder / runs.PAGE}", sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, list(METHODS))
    parser.add_argument("--out", type=Path, help="the run folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    given = vars(parser.parse_args(argv))
    resume = given.pop("resume")
    dataset, method = (given.get(name, getattr(Settings, name)) for name in ("dataset", "method"))
    folder = (given.pop("out") or runs.default_folder(dataset, method, resume)).expanduser()
    with command(f"interrupted; to go on, run the same command with --out {folder} --resume"), ranks.joined():
        train(runs.settings_for(folder, resume, given), folder, resume)


if __name__ == "__main__":
    main()
