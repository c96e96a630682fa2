"""The training runs behind docs/results.md. Each is a train.py command; its figures go to experiments/results/.

python experiments/measure.py esnli-small
python experiments/measure.py 'no-highlights/*'

Finished runs are kept under runs/measure/ and not trained again.
"""

import argparse
import json
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

import runs
import train
from record import record

COMMANDS = {
    "esnli-small": "--dataset esnli-small",
    "esnli-small-pte": "--dataset esnli-small --method pte",
    "esnli-small-etp": "--dataset esnli-small --method etp",
    "cose": "--dataset cose",
    "movies": "--dataset movies",
    "movies-512": "--dataset movies --max-length 512",
}
for seed in range(3):
    # With no highlights, only the gradient through top-k can teach the extractor anything.
    for estimator in ("aimle", "none"):
        COMMANDS[f"no-highlights/toy-{estimator}-{seed}"] = f"--plausibility 0 --estimator {estimator} --seed {seed}"
    COMMANDS[f"no-highlights/esnli-small-{seed}"] = (
        f"--dataset esnli-small --plausibility 0 --epochs 2 --eval-size 3000 --seed {seed}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="+", help="of these names: " + ", ".join(COMMANDS))
    for pattern in parser.parse_args().patterns:
        for name in [name for name in COMMANDS if fnmatch(name, pattern)] or parser.error(
            f"no run is called {pattern}"
        ):
            folder, flags = Path("runs/measure", name), f"{COMMANDS[name]} --preset laptop"
            train.main([*flags.split(), "--out", str(folder), "--resume"])
            settings, results = runs.describe(folder).settings, json.loads((folder / runs.METRICS).read_text())
            record(name, settings.device, {"command": f"train.py {flags}", "settings": asdict(settings)} | results)


if __name__ == "__main__":
    main()
