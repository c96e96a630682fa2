"""Reproduce the paper's studies: train the runs that are missing, then write each study's tables
and figure.

python experiments/reproduce.py                    # all of them; many hours on a laptop
python experiments/reproduce.py esnli ood --workers 2
python experiments/reproduce.py --preset paper     # at the paper's size, for a GPU

A run is done if its file is in experiments/results/PRESET/runs/; delete that and runs/PRESET/NAME
to train it again. One that was interrupted goes on from its checkpoint. studies.py and
studies_ours.py say what each study needs and shows.
"""

import argparse
import json
import os
import sys
from dataclasses import asdict, replace
from functools import partial
from multiprocessing import connection
from multiprocessing.context import SpawnProcess
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

import clone  # noqa: F401

import data
import record
import runs
import score
import studies
import studies_ours
import train
import tune
from baselines import PaperREFER
from explain import Explainer
from files import UserError, command, existing, notice, write_text
from plan import EXAMPLE_KS, EXAMPLES, SCORES, Run

STUDIES = studies.STUDIES | studies_ours.STUDIES
RECIPE: dict[str, Any] = {  # for accuracy and agreement with people, chosen on validation rows
    "encoder": "FacebookAI/roberta-base",
    "train_size": None,
    "layer_decay": 0.9,
    "faithfulness": 0.3,
    "balance": 0.4,
    "effect": 0,
}
SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "laptop": {  # docs/studies.md says how long these take
        "esnli": {"dataset": "esnli-small", "max_steps": 560, "eval_size": 1000},
        "cose": {"dataset": "cose", "max_steps": 160, "eval_size": 1000},
        "grid": {"dataset": "cose", "max_steps": 100, "eval_size": 1000},
        "best": RECIPE | {"dataset": "esnli-small", "lr": 1e-4, "epochs": 6},
        "accurate": RECIPE | {"dataset": "esnli-more", "lr": 5e-5, "max_steps": 1700},
        "unguided": {"dataset": "esnli-small"},
        "hatexplain": RECIPE | {"dataset": "hatexplain", "lr": 5e-5},
        "whole-esnli": {"dataset": "esnli-small", "eval_size": 1000},
        "whole-sst": {"dataset": "$REFER_DATA/sst", "eval_size": 1000},
        "whole-cose": {"dataset": "cose", "eval_size": 500},
        "whole-movies": {"dataset": "movies"},
    },
    "paper": {
        "esnli": {"dataset": "esnli"},
        "cose": {"dataset": "cose"},
        "grid": {"dataset": "cose"},
        "best": {"dataset": "esnli"},
        "accurate": {"dataset": "esnli"},
        "unguided": {"dataset": "esnli"},
        "hatexplain": {"dataset": "hatexplain"},
        "whole-esnli": {"dataset": "esnli"},
        "whole-sst": {"dataset": "$REFER_DATA/sst"},
        "whole-cose": {"dataset": "cose"},
        "whole-movies": {"dataset": "movies"},
    },
}

# The paper's methods differ in nothing but the method: all have `refer-paper`'s values for these.
AS_PRINTED = {name: PaperREFER.defaults[name] for name in ("smoothing", "balance", "unguided_lr")}


def result_name(run: Run, preset: str) -> str:
    """A run that two studies share has one name.

    At the paper's size, the best run is the default one.
    """
    same = next(name for name, size in SIZES[preset].items() if size == SIZES[preset][run.size])
    return f"{preset}/runs/{replace(run, size=same).name}"


def given(run: Run, preset: str) -> dict[str, Any]:
    return (
        {"preset": preset}
        | SIZES[preset][run.size]
        | run.settings
        | (AS_PRINTED if run.method != "refer" else {})
    )


def saved(run: Run, preset: str) -> dict[str, Any]:
    path = record.RESULTS / f"{result_name(run, preset)}.json"
    found = json.loads(path.read_text()) if path.exists() else {}
    for name, value in given(run, preset).items():
        if found and (was := found["settings"][name]) != value:
            raise UserError(
                f"{path} has {name} {was}, not {value}; delete it, and its folder in runs/{preset}"
            )
    return found


def wanted(run: Run, preset: str) -> list[str]:
    """The scores that any study wants of a run.

    They are all taken at once, while its weights are at hand.
    """
    needs = [need for study in STUDIES.values() for need in study.needs]
    names = {
        name for other, name in needs if result_name(other, preset) == result_name(run, preset)
    }
    return sorted(filter(has_data, names if "validation" in names else names | {"test"}))


def done(run: Run, preset: str) -> bool:
    return saved(run, preset).keys() >= set(wanted(run, preset))


def has_data(name: str) -> bool:
    """Three of the paper's files have no download."""
    paths = [
        Path(os.path.expandvars(word))
        for word in SCORES.get(name, "").split()
        if word.startswith("$")
    ]
    return all(map(existing, paths))


def take_score(name: str, folder: Path) -> dict[str, Any]:
    if name == "test":
        return json.loads((folder / runs.METRICS).read_text())["test"]
    if name in EXAMPLES:
        return Explainer(folder, k=EXAMPLE_KS)(*EXAMPLES[name]).as_dict()
    if name in ("val", "val loo"):
        run = runs.load(folder)
        dataset = data.load_dataset(run.model.settings.dataset, rules=run.rules())
        return tune.on_validation_rows(run, dataset, "loo" if name == "val loo" else None)
    flags = [
        str(existing(Path(os.path.expandvars(w)))) if w.startswith("$") else w
        for w in SCORES[name].split()
    ]
    if rows := runs.describe(folder)[0].eval_size:
        flags = ["--eval-size", str(rows), *flags]
    if "--audit" in flags:
        with FileLock(folder.parent / "judge.lock"):  # one worker trains it, and the others wait
            score.find_judge(runs.load(folder), folder, None)
    return record.brief(record.scored([str(folder), *flags]))


def complete(run: Run, preset: str) -> None:
    """Train a run, unless its folder holds it, and record its scores."""
    name = result_name(run, preset)
    found = saved(run, preset)
    folder = Path("runs", preset, Path(name).name)
    asked = given(run, preset)
    dataset = asked.get("dataset", "toy")  # the record names it so, and not by this machine's path
    settings = runs.settings_for(folder, True, asked | {"dataset": os.path.expandvars(dataset)})
    scores: dict[str, Any] = {}
    if wanted(run, preset) == ["validation"]:  # part of a search, which must not see the test rows
        training, scores["validation"] = tune.trial(settings, folder)
        runs.tidy(folder)
    else:
        train.train(settings, folder, resume=True)
        training = json.loads((folder / runs.METRICS).read_text())["train"]
    if found.get("train") != training:  # one file's figures must all be of the same weights
        last_step = json.loads((folder / runs.LOG).read_text().splitlines()[-1])
        named = asdict(settings) | {"dataset": dataset}
        found = {"settings": named, "train": training, "beta": last_step.get("beta")}
    scores |= {
        key: take_score(key, folder) for key in wanted(run, preset) if key not in found | scores
    }
    record.record(name, settings.device, found | record.brief(scores))


def attempt(run: Run, preset: str) -> None:
    """One run that fails, say by a loss that is not finite, should not cost the night's others."""
    try:
        complete(run, preset)
    except (UserError, SystemExit) as error:  # score.py ends with the latter
        if getattr(error, "code", None) == 130:
            raise KeyboardInterrupt from error
        notice(f"{run.name} failed: {error}")


def work(run: Run, preset: str, threads: int) -> None:
    torch.set_num_threads(threads)
    with command(f"{run.name} stopped"):
        attempt(run, preset)


def side_by_side(todo: list[Run], preset: str, workers: int) -> None:
    """A process for each run.

    A pool would wait for ever for one that the system kills, say for its memory.
    """
    threads = max(1, torch.get_num_threads() // workers)
    started: list[SpawnProcess] = []
    try:
        for run in todo:
            while len(busy := [each for each in started if each.is_alive()]) >= workers:
                connection.wait([process.sentinel for process in busy])
            process = SpawnProcess(target=work, name=run.name, args=(run, preset, threads))
            process.start()
            started.append(process)
    finally:  # Ctrl-C reaches them too, and each saves a checkpoint
        for process in started:
            process.join()
            if (process.exitcode or 0) < 0:
                notice(f"{process.name} was killed; if memory ran out, lower --workers")


def write_page(name: str, preset: str) -> None:
    study = STUDIES[name]
    page = record.RESULTS / preset / f"{name}.md"
    for absent in sorted({needed for _, needed in study.needs if not has_data(needed)}):
        notice(f"{name}: there is no {SCORES[absent].split()[-1]}, so {absent} is not scored")
    write_text(page, study.page(partial(saved, preset=preset), page.with_suffix(".png")))
    print(f"\n{page.read_text()}")


def main(argv: list[str] | None = None) -> None:
    about = "\n".join(f"  {name:12}{study.title}" for name, study in STUDIES.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\n{about}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="default: all")
    parser.add_argument("--preset", default="laptop", choices=list(SIZES))
    parser.add_argument(
        "--workers", type=int, default=1, help="runs at a time; on CPU, one a core is fastest"
    )
    args = parser.parse_args(argv)
    if unknown := [name for name in args.studies if name not in STUDIES]:
        parser.error(f"no study is called {unknown[0]}; choose from {', '.join(STUDIES)}")
    chosen = args.studies or list(STUDIES)
    preset = args.preset
    needed = {result_name(run, preset): run for name in chosen for run, _ in STUDIES[name].needs}

    with command("interrupted; the same command goes on from here"):
        left = [run for run in needed.values() if not done(run, preset)]
        print(f"{len(needed) - len(left)} of {len(needed)} runs are done", flush=True)
        if args.workers > 1:
            side_by_side(left, preset, args.workers)
        else:
            for run in left:
                attempt(run, preset)
        whole = [
            name for name in chosen if all(done(run, preset) for run, _ in STUDIES[name].needs)
        ]
        for name in whole:
            write_page(name, preset)
    if whole != chosen:
        sys.exit(
            "error: a run failed, so there is no page for "
            f"{', '.join(n for n in chosen if n not in whole)}"
        )


if __name__ == "__main__":
    main()
