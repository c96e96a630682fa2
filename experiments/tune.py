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

import data
import record
import runs
import scoring
import train
import training
from settings import Settings


def trial(settings: Settings, folder: Path) -> tuple[dict[str, float], dict[str, Any]]:
    """Train in `folder`, or go on from its checkpoint. Returns the training's speed, and validation
    figures.

    Those are at the run's own k, beside a random ranking's, and the same whichever losses it trains
    for.
    """
    dataset = data.load_dataset(
        settings.dataset, settings.data_dir, runs.rules(settings, vars(settings))
    )
    run = runs.new(settings, dataset.labels, *dataset.train[0].shape)
    train_rows, val_rows = (training.prepare(dataset, split, run) for split in ("train", "val"))
    with runs.claim(folder, run, dataset, resume=True):
        speed = train.fit(run.model, train_rows, val_rows, folder)
    predictions = scoring.test(run.model, val_rows, scoring.pick_explainers(run.model), aopc=False)
    return speed, scoring.overall(predictions, run.model)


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
