"""Compare finished runs: one table of their test figures, and a plot of their training curves.

python experiments/compare.py runs/a runs/b runs/c
python experiments/compare.py runs/top-k-* runs/span-* --plot curves.png

Runs that differ only in their seed share a row, of mean ± standard deviation. A change to the code
is no setting, so a row also needs one folder name, but for a number at its end, and no seed twice.
"""

import json
import re
from collections import defaultdict
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.figure import Figure

import clone  # noqa: F401

import runs
from files import UserError, command, notice, reading
from pages import over_seeds
from scoring.report import columns
from settings import make_parser

FIGURES = frozendict(  # by heading, the keys that lead to each in metrics.json
    {
        "accuracy": ["accuracy"],
        "comp": ["comp"],
        "suff": ["suff"],
        "AUPRC": ["auprc"],
        "auto size": ["auto", "size"],
        "auto token F1": ["auto", "token_f1"],
        "auto IOU F1": ["auto", "iou_f1"],
        "BLEU": ["bleu"],
    }
)
NOT_CHOSEN = ("seed", "threshold", "old_labels", *runs.MAY_CHANGE)  # these do not part a row


class Finished(NamedTuple):
    folder: Path
    seed: int
    settings: dict[str, Any]
    test: dict[str, Any]
    log: list[dict[str, Any]]


def read(folder: Path) -> Finished:
    settings = asdict(runs.describe(folder)[0])
    if not runs.finished(folder):
        raise UserError(f"{folder} has not finished; leave it out, or --resume it")
    with reading(folder, runs.RESTORE):
        test = json.loads((folder / runs.METRICS).read_text())["test"]
        log = list(map(json.loads, (folder / runs.LOG).read_text().splitlines()))
    chosen = {name: value for name, value in settings.items() if name not in NOT_CHOSEN}
    return Finished(folder, settings["seed"], chosen, test, log)


def grouped(found: list[Finished]) -> dict[str, list[Finished]]:
    """By name, and by the settings that are not the same in all."""
    first = found[0].settings
    differing = [key for key in first if any(run.settings[key] != first[key] for run in found)]
    alike = defaultdict(list)
    for run in found:
        name = re.sub(r"[-_/]?(seed)?[-_]?\d+$", "", run.folder.as_posix())
        changes = "".join(f" {key}={run.settings[key]}" for key in differing)
        alike[name, changes].append(run)

    groups = {}
    for (name, changes), group in alike.items():
        if len({run.seed for run in group}) == len(group) > 1:
            groups[name + changes] = group
        else:  # one seed twice means that the code differed
            groups |= {run.folder.as_posix() + changes: [run] for run in group}
    return groups


def cell(group: list[Finished], keys: list[str]) -> str:
    values: list[Any] = [run.test for run in group]
    for key in keys:
        values = [value[key] for value in values if key in value]
    return over_seeds(values) if len(values) == len(group) else ""


def table(groups: dict[str, list[Finished]]) -> str:
    rows = [["", "runs", *FIGURES]]
    for name, group in groups.items():
        rows.append([name, str(len(group)), *(cell(group, keys) for keys in FIGURES.values())])
    return columns(rows)


def plot(groups: dict[str, list[Finished]], path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for i, (name, group) in enumerate(groups.items()):
        for run in group:
            last = [line for line in run.log if line.get("stage") == run.log[-1].get("stage")]
            losses = [line.get("task", line["loss"]) for line in last]
            window = 1 + len(losses) // 30
            smooth = np.convolve(losses, np.ones(window) / window, "valid")
            label = name.replace("$", r"\$") if run is group[0] else None
            loss.plot(range(window, len(losses) + 1), smooth, color=f"C{i}", label=label)
            points = [(line["step"], line["val"]["accuracy"]) for line in last if "val" in line]
            accuracy.plot(*zip(*points, strict=True), "o-", color=f"C{i}")
    loss.set(xlabel="step", ylabel="task loss")
    accuracy.set(xlabel="step", ylabel="validation accuracy")
    figure.legend(loc="outside upper center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="folders that train.py wrote")
    parser.add_argument("--plot", type=Path, default="runs/curves.png", help="default: %(default)s")
    args = parser.parse_args(argv)
    with command():
        if args.plot.suffix not in (".png", ".svg", ".pdf"):
            raise UserError(f"--plot must end in .png, .svg or .pdf, not {args.plot.name}")
        folders = [path for path in args.runs if not path.is_file()]  # runs/* has the plot too
        groups = grouped(list(map(read, folders or args.runs)))
        print(table(groups))
        if not find_spec("matplotlib"):
            return notice("for the training curves, pip install matplotlib")
        plot(groups, args.plot)
        print(f"\ncurves in {args.plot}")


if __name__ == "__main__":
    main()
