"""Try other settings for the laptop preset. It prints validation figures and never scores the test rows.

python experiments/tune.py '{"lr": 1e-4}' '{"dropout": 0.1, "epochs": 4}'
"""

import json
import sys
import tempfile
from pathlib import Path

import data
import loop
import runs
import train


def main() -> None:
    for changes in sys.argv[1:] or sys.exit(__doc__):
        settings = runs.configure(**{"dataset": "esnli-small", "preset": "laptop"} | json.loads(changes))
        dataset = data.load_dataset(settings.dataset, settings.data_dir)
        run = runs.new(settings, dataset.labels, *dataset.train[0].shape)
        train_rows, val_rows = (train.prepare(dataset, split, run) for split in ("train", "val"))
        with tempfile.TemporaryDirectory() as folder:
            loop.fit(run.model, train_rows, val_rows, Path(folder))
        print(changes, json.dumps(loop.validate(run.model, val_rows)), flush=True)


if __name__ == "__main__":
    main()
