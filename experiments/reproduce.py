"""Reproduce the paper's studies: train the runs that are missing, then write each study's tables and figure.

python experiments/reproduce.py                    # all of them; many hours on a laptop
python experiments/reproduce.py esnli ood --workers 2
python experiments/reproduce.py --preset paper     # at the paper's size, for a GPU

A run is done if its file is in experiments/results/PRESET/runs/; delete that and runs/PRESET/NAME to train it again.
One that was interrupted goes on from its checkpoint. studies.py says what each study needs and shows.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import data
import record
import runs
import score
import train
from explain import Explainer
from files import command, existing, notice, write_text
from settings import flag_name
from studies import EXAMPLE, EXAMPLE_KS, SCORES, STUDIES, Run

SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "laptop": {  # the steps are about four minutes of REFER on 2 cores
        "esnli": {"dataset": "esnli-small", "max_steps": 560, "eval_size": 1000},
        "cose": {"dataset": "cose", "max_steps": 160, "eval_size": 1000},
        "best": {"dataset": "esnli-small", "encoder": "FacebookAI/roberta-base", "lr": 1e-4, "epochs": 5},
    },
    "paper": {"esnli": {"dataset": "esnli"}, "cose": {"dataset": "cose"}, "best": {"dataset": "esnli"}},
}


def cose_val(data_dir: Path) -> data.Dataset:
    """The grid of loss weights is a search, so it is scored on validation rows."""
    dataset = data.DATASETS["cose"](data_dir)
    return replace(dataset, test=dataset.val)


data.DATASETS["cose-val"] = cose_val


def result_name(run: Run, preset: str) -> str:
    """A run that two studies share has one name. At the paper's size, the best run is the default one."""
    same = next(name for name, size in SIZES[preset].items() if size == SIZES[preset][run.size])
    return f"{preset}/runs/{replace(run, size=same).name}"


def saved(run: Run, preset: str) -> dict[str, Any]:
    path = record.RESULTS / f"{result_name(run, preset)}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def missing(run: Run, preset: str) -> list[str]:
    """The scores that any study wants of a run. They are all taken at once, while its weights are at hand."""
    wanted = {name for study in STUDIES.values() for other, name in study.needs if other == run} | {"test"}
    return sorted(name for name in wanted - saved(run, preset).keys() if has_data(name))


def has_data(name: str) -> bool:
    """Three of the paper's files have no download."""
    paths = [Path(os.path.expandvars(word)) for word in SCORES.get(name, "").split() if word.startswith("$")]
    return all(map(existing, paths))


def take_score(name: str, folder: Path) -> dict[str, Any]:
    if name == "test":
        return json.loads((folder / runs.METRICS).read_text())["test"]
    if name == "example":
        return Explainer(folder, k=EXAMPLE_KS)(*EXAMPLE).as_dict()
    flags = [str(existing(Path(os.path.expandvars(w)))) if w.startswith("$") else w for w in SCORES[name].split()]
    if rows := runs.describe(folder)[0].eval_size:
        flags += ["--eval-size", str(rows)]
    if "--audit" in flags:
        with FileLock(folder.parent / "judge.lock"):  # one worker trains it, and the others wait
            score.find_judge(runs.load(folder), folder, None)
    with tempfile.TemporaryDirectory() as scratch:
        score.main([str(folder), *flags, "--out", f"{scratch}/figures.json"])
        figures = json.loads(Path(scratch, "figures.json").read_text())
    return {key: value for key, value in figures.items() if key not in ("right", "wrong")}


def complete(run: Run, preset: str) -> None:
    """Train a run, unless its folder holds it, and record its scores."""
    name, given = result_name(run, preset), {"preset": preset} | SIZES[preset][run.size] | run.settings
    folder, flags = Path("runs", preset, Path(name).name), [f"{flag_name(key)}={value}" for key, value in given.items()]
    found, names = saved(run, preset), missing(run, preset)
    if not (folder / runs.METRICS).exists():  # the figures of one file must all come from the same weights
        found, names = {}, sorted({*names, *found.keys() & {*SCORES, "test", "example"}})
    train.main([*flags, "--out", str(folder), "--resume"])
    settings, training = runs.describe(folder)[0], json.loads((folder / runs.METRICS).read_text())["train"]
    about = {"command": " ".join(["train.py", *flags]), "settings": asdict(settings), "train": training}
    scores = {name: take_score(name, folder) for name in names if has_data(name)}
    rounded = json.loads(json.dumps(scores), parse_float=lambda number: round(float(number), 4))
    record.record(name, settings.device, about | found | rounded)


def main(argv: list[str] | None = None) -> None:
    about = "\n".join(f"  {name:12}{study.title}" for name, study in STUDIES.items())
    parser = argparse.ArgumentParser(description=f"{__doc__}\n{about}", formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="default: all")
    parser.add_argument("--preset", default="laptop", choices=list(SIZES))
    parser.add_argument("--workers", type=int, default=1, help="runs at a time; on CPU, one a core is fastest")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.studies if name not in STUDIES]:
        parser.error(f"no study is called {unknown[0]}; choose from {', '.join(STUDIES)}")
    chosen = {name: STUDIES[name] for name in args.studies or STUDIES}
    needed = {result_name(run, args.preset): run for study in chosen.values() for run, _ in study.needs}
    left, job = [run for run in needed.values() if missing(run, args.preset)], partial(complete, preset=args.preset)
    print(f"{len(needed) - len(left)} of {len(needed)} runs are done")

    with command("interrupted; the same command goes on from here"):
        if args.workers > 1:
            threads = (max(1, torch.get_num_threads() // args.workers),)
            with ProcessPoolExecutor(args.workers, get_context("spawn"), torch.set_num_threads, threads) as pool:
                list(pool.map(job, left))
        else:
            list(map(job, left))
        for name, study in chosen.items():
            for absent in {wanted for run, wanted in study.needs if wanted not in saved(run, args.preset)}:
                notice(f"{name}: left out {absent}, which needs {SCORES[absent].split()[-1]}")
            page = record.RESULTS / args.preset / f"{name}.md"
            write_text(page, study.page(partial(saved, preset=args.preset), page.with_suffix(".png")))
            print(f"\n{page.read_text()}")


if __name__ == "__main__":
    main()
