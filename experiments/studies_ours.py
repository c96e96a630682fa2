"""The studies of our extractor, against leave-one-out. reproduce.py trains and writes them."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pages import DEFINITION_OF_F, PAPERS_AUPRC, draw, f_of, over_seeds, table
from plan import Results, Run, Study
from settings import Settings

DEFINITION = f"{DEFINITION_OF_F} The judge's F is by its own probabilities, at k = 50."
WHOLE = Run("whole-esnli")
TEACHERS = {
    (guided, teachers): [
        replace(WHOLE, plausibility=None if guided else 0, seed=seed, **changes)
        for seed in range(seeds)
    ]
    for guided in (True, False)
    for teachers, changes, seeds in (
        ("both", dict[str, Any](), 3),
        ("AIMLE alone", {"effect": 0}, 1),
        ("the effect loss alone", {"estimator": "none"}, 1),
    )
}
PLAUSIBILITIES = {
    weight: replace(WHOLE, plausibility=None if weight == Settings.plausibility else weight)
    for weight in (0, 2, 4, 8, 32)
}
TASKS = {  # each run, and its scores for the extractor and for leave-one-out on the same rows
    "sst": (Run("whole-sst"), "test", "loo"),
    "cose": (Run("whole-cose"), "test", "loo"),
    "movies": (Run("whole-movies"), "sample", "sample loo"),
}


def faithful(results: Results, _: Path) -> str:
    def figures(found: Mapping[str, Any]) -> list[float]:
        test = found["test"]
        explainers = [f_of(found[name]) for name in ("test", "loo", "gate")]
        judged = f_of(found["audit"]["audit"]["own"], "judge_")
        return [test["accuracy"], *explainers, test["paper"]["auprc"], judged]

    rows = []
    for (guided, teachers), seeds in TEACHERS.items():
        found = list(map(results, seeds))
        verdicts = ", ".join(sorted({each["audit"]["audit"]["verdict"] for each in found}))
        cells = map(over_seeds, zip(*map(figures, found), strict=True))
        rows.append(["yes" if guided else "no", teachers, *cells, verdicts])
    headings = ["highlights", "faithfulness is taught by", "accuracy", "F", "F of `loo`"]
    headings += ["F of `gate`", "AUPRC", "the judge's F", "audit"]
    note = f"± is the standard deviation over three seeds; other rows are seed 0. {PAPERS_AUPRC}"
    return f"{table(headings, rows)}\n\n{DEFINITION} {note}"


def trade_off(results: Results, figure: Path) -> str:
    found = [results(run) for run in PLAUSIBILITIES.values()]

    def series(own: str, loo: str) -> dict[str, list[float]]:
        return {
            "F": [f_of(each[own]) for each in found],
            "F of leave-one-out": [f_of(each[loo]) for each in found],
            "AUPRC": [each[own]["paper"]["auprc"] for each in found],
            "accuracy": [each[own]["accuracy"] for each in found],
        }

    test = series("test", "loo")
    numbers = table(["`--plausibility`", *test], zip(PLAUSIBILITIES, *test.values(), strict=True))
    picture = draw(figure, "--plausibility", list(PLAUSIBILITIES), series("val", "val loo"))
    note = f"{PAPERS_AUPRC} The plot is of the validation rows, by which to choose."
    return "\n\n".join([numbers, note, picture])


def tasks(results: Results, _: Path) -> str:
    rows = []
    for (name, (run, own, loo)), effect in product(TASKS.items(), (None, 0)):
        found = results(replace(run, effect=effect))
        audit = found["audit"]["audit"]
        row = [name, "no" if effect == 0 else "yes", found["test"]["accuracy"], f_of(found["test"])]
        row += [found[own]["rows"], f_of(found[own]), f_of(found[loo])]
        rows.append([*row, f_of(audit["own"], "judge_"), audit["verdict"]])
    headings = ["", "effect loss", "accuracy", "F", "rows beside `loo`", "F on those", "F of `loo`"]
    return f"{table([*headings, "the judge's F", 'audit'], rows)}\n\n{DEFINITION}"


STUDIES = {
    "faithful": Study(
        "What teaches the extractor to be faithful",
        list(product(sum(TEACHERS.values(), []), ("test", "loo", "gate", "audit"))),
        faithful,
    ),
    "trade-off": Study(
        "Faithfulness against agreement with people",
        list(product(PLAUSIBILITIES.values(), ("test", "loo", "val", "val loo"))),
        trade_off,
    ),
    "tasks": Study(
        "The effect loss on one text, multiple choice and long documents",
        [
            (replace(run, effect=effect), score)
            for run, *scores in TASKS.values()
            for effect, score in product((None, 0), (*scores, "audit"))
        ],
        tasks,
    ),
}
