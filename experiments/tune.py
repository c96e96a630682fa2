"""Try other settings for the laptop preset. It scores validation rows, and never the test rows.

python experiments/tune.py '{"lr": 1e-4}' '{"dropout": 0.1, "epochs": 4}'

Each trial's figures are printed, and kept in experiments/results/tune/ under the name of its
changes.
"""

import json
import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import clone  # noqa: F401

import extra_data  # noqa: F401
import record
import runs
import scoring
import train
import training
from formats import Dataset
from settings import Settings


def on_validation_rows(run: runs.Run, dataset: Dataset, explainer: str | None = None) -> dict:
    """The figures that the test rows would get."""
    rows = training.prepare(dataset, "val", run)
    predictions = scoring.test(run.model, rows, scoring.pick_explainers(run.model, explainer))
    return record.brief(scoring.score(run.model, predictions, dataset.title))


def trial(settings: Settings, folder: Path) -> tuple[dict[str, float], dict[str, Any]]:
    """Train in `folder`, or go on from its checkpoint: the speed, and the validation figures."""
    dataset, run = training.load(settings, folder)
    train_rows = training.prepare(dataset, "train", run)
    val_rows = training.prepare(dataset, "val", run)
    with runs.claim(folder, run, dataset, resume=True):
        run.model.settings = training.suit_to_rows(run.model, train_rows, dataset.title)
        speed = train.fit(run.model, train_rows, val_rows, folder)
    return speed, on_validation_rows(run, dataset)


def main(argv: list[str]) -> None:
    for changes in argv or sys.exit(__doc__):
        settings = runs.configure(
            **{"dataset": "esnli-small", "preset": "laptop"} | json.loads(changes)
        )
        with tempfile.TemporaryDirectory() as folder:
            figures = trial(settings, Path(folder))[1]
        print(changes, json.dumps(figures), flush=True)
        name = "-".join(re.findall(r"[\w.]+", changes)) or "default"
        record.record(
            f"tune/{name}", settings.device, {"settings": asdict(settings), "validation": figures}
        )


if __name__ == "__main__":
    main(sys.argv[1:])
