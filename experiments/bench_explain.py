"""`bench.py explain`: faithfulness against time, for our explainers, shap, lime and captum.

All explain one public classifier, in one dtype, on the same rows, and one function scores their
rankings. The run is `measure.py sst2-fitted`. The lime library takes up to a minute a text, so it
gets only some of the rows, and so does our shap, which is also timed at fewer cuts on all of them.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy import ndarray
from torch.nn.utils.rnn import pad_sequence

import data
import extra_data  # noqa: F401
import runs
import scoring
from baselines import Explainer
from formats import Row
from libraries import Libraries
from metrics import AOPC_KS
from record import RESULTS
from settings import Settings
from timing import seconds

RUN = Path("runs/measure/sst2-fitted")
ROWS = {"sst-texts": 60, "movie-sentences": 24}
ONE_PASS = ("extractor", "gate", "gxi")
OURS = ("extractor", "gate", "gxi", "loo", "ig", "lime", "shap")
EVERY = {"lime library": 5, "shap": 5}  # the slowest get every fifth row
FEWER_CUTS = 150
LIBRARIES = {"captum ig": "integrated_gradients", "shap library": "shap", "lime library": "lime"}
LABEL_PLACES = {  # in points from the dot, if not on its left
    "captum ig": (6, 0),
    "shap": (-4, 8),
    "lime": (3, 14),
    "shap library": (6, 0),
    "lime library": (-6, -10),
}

type Rankings = dict[str, ndarray]  # by text


def faithfulness(run: runs.Run, rows: list[Row], rankings: Rankings) -> ndarray:
    """Each row's comprehensiveness less sufficiency."""

    def look_up(_: object, batch: Any) -> torch.Tensor:
        scores = [torch.tensor(rankings[row.example.texts[0]]).float() for row in batch.rows]
        return pad_sequence(scores, batch_first=True).to(batch.words.device)

    found = []
    for p in scoring.predict(run.model, rows, {"given": Explainer(look_up)}, AOPC_KS):
        _, on_r, on_rest = np.mean([p.ranking.cut[k][:, p.label] for k in AOPC_KS], 0)
        found.append(on_r - on_rest)
    return np.array(found)


def by_us(
    run: runs.Run, name: str, rows: list[Row], rankings: Rankings, steps: int | None = None
) -> None:
    """From the texts, as the libraries start, and with the prediction."""
    explainers = scoring.pick_explainers(run.model, None if name == "extractor" else name, steps)
    rows = run.encode([row.example for row in rows], "the sample")
    for p in scoring.predict(run.model, rows, explainers):
        rankings[p.row.example.texts[0]] = p.ranking.scores


def by_library(libraries: Libraries, name: str, rows: list[Row], rankings: Rankings) -> None:
    texts = [row.example.texts[0] for row in rows]
    for text, label in zip(texts, libraries.probabilities(texts).argmax(1).tolist(), strict=True):
        rankings[text] = getattr(libraries, name)(text, label)


def compare(run: runs.Run, rows: list[Row], contenders: dict[str, Callable]) -> dict[str, Any]:
    """Each one's lead is over the extractor, on the rows that it gets."""
    figures = {}
    by_row = {}
    for name, explain in contenders.items():
        every = EVERY.get(name, 1)
        given = rows[::every]
        rankings: Rankings = {}
        shortest = min(rows, key=lambda row: row.size)
        explain(rows if name in ONE_PASS else [shortest], {})  # warms up
        took = seconds(partial(explain, given, rankings), run.model.settings)
        by_row[name] = faithfulness(run, given, rankings)
        lead = by_row[name] - by_row["extractor"][::every]
        figures[name] = {
            "rows": len(given),
            "f": by_row[name].mean(),
            "lead": lead.mean(),
            "error_of_lead": lead.std(ddof=1) / len(given) ** 0.5,
            "ms": 1000 * took / len(given),
        }
        print(f"  {name:15} F {by_row[name].mean():6.3f} {figures[name]['ms']:9.1f} ms", flush=True)
    return figures


def bench(settings: Settings) -> dict[str, Any]:
    run = runs.load(RUN, settings.device, settings.dtype)
    classifier = run.model.settings.classifier
    libraries = Libraries(classifier, settings.device, settings.dtype)
    contenders: dict[str, Callable] = {name: partial(by_us, run, name) for name in OURS}
    contenders[f"shap, {FEWER_CUTS} cuts"] = partial(by_us, run, "shap", steps=FEWER_CUTS)
    for name, method in LIBRARIES.items():
        contenders[name] = partial(by_library, libraries, method)

    figures = {"classifier": classifier} | json.loads((RUN / runs.METRICS).read_text())["train"]
    for name, size in ROWS.items():
        rows = run.encode(data.sample(data.load_dataset(name).test, size, 0), name)
        print(f"{name}, on {size} rows")
        figures[name] = compare(run, rows, contenders)
    plot(figures["sst-texts"], RESULTS / "bench/explain.png")
    return figures


def plot(found: dict[str, Any], path: Path) -> None:
    """Each stands at its lead over the extractor, so that those with fewer rows compare too."""
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, point in found.items():
        if name == "gxi":  # no better than chance, and far below the others
            continue
        theirs = name in LIBRARIES
        colour = "#c25700" if name == "extractor" else "#59636e" if theirs else "#1565c0"
        place = point["ms"], found["extractor"]["f"] + point["lead"]
        axes.errorbar(*place, point["error_of_lead"], fmt="s" if theirs else "o", color=colour)
        offset = LABEL_PLACES.get(name, (-6, 0))
        side = "left" if offset[0] > 0 else "right"
        axes.annotate(name, place, offset, textcoords="offset points", ha=side, color=colour)
    axes.set_xscale("log")
    axes.margins(0.15, 0.1)
    axes.set_xlabel("milliseconds a text, on SST (squares: not ours; bars: a standard error)")
    axes.set_ylabel("comprehensiveness less sufficiency")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
