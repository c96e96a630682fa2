"""`bench.py explain`: faithfulness against time, for our explainers, shap, lime and captum.

All explain one public classifier, in one dtype, on the same rows, and one function scores their
rankings. The run is `measure.py sst2-fitted`. The slowest take up to a minute a text, so they get a
few rows; beside those, the others are scored on more.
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
ROWS = {"sst-texts": (60, 12), "movie-sentences": (30, 4)}  # for all but the slowest, and for all
ONE_PASS = ("extractor", "gate", "gxi")
OURS = ("extractor", "gate", "gxi", "loo", "ig", "lime", "shap")
SLOWEST = ("lime library", "shap")
FEWER_CUTS = 150  # than our shap's default, to time it at about the library's faithfulness
# In points above the dot, where labels would collide.
LABEL_HEIGHTS = {"extractor": -14, "captum ig": -14, "lime": -14, "shap library": 24}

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
    figures = {}
    by_row = {}
    for name, explain in contenders.items():
        rankings: Rankings = {}
        shortest = min(rows, key=lambda row: row.size)
        explain(rows if name in ONE_PASS else [shortest], {})  # warms up
        took = seconds(partial(explain, rows, rankings), run.model.settings)
        by_row[name] = faithfulness(run, rows, rankings)
        lead = by_row[name] - by_row["extractor"]
        figures[name] = {
            "f": by_row[name].mean(),
            "error_of_lead": lead.std(ddof=1) / len(rows) ** 0.5,
            "ms": 1000 * took / len(rows),
        }
        print(f"  {name:12} F {figures[name]['f']:6.3f} {figures[name]['ms']:9.1f} ms", flush=True)
    return {"rows": len(rows), "explainers": figures}


def bench(settings: Settings) -> dict[str, Any]:
    run = runs.load(RUN, settings.device, settings.dtype)
    classifier = run.model.settings.classifier
    libraries = Libraries(classifier, settings.device, settings.dtype)
    contenders: dict[str, Callable] = {name: partial(by_us, run, name) for name in OURS}
    contenders[f"shap, {FEWER_CUTS} cuts"] = partial(by_us, run, "shap", steps=FEWER_CUTS)
    contenders["captum ig"] = partial(by_library, libraries, "integrated_gradients")
    contenders["shap library"] = partial(by_library, libraries, "shap")
    contenders["lime library"] = partial(by_library, libraries, "lime")

    faster = {name: contenders[name] for name in contenders if name not in SLOWEST}

    figures = {"classifier": classifier} | json.loads((RUN / runs.METRICS).read_text())["train"]
    for name, sizes in ROWS.items():
        print(f"{name}, on {sizes[0]} rows and then {sizes[1]}")
        examples = data.load_dataset(name).test
        many, few = (run.encode(data.sample(examples, n, 0), name) for n in sizes)
        figures[f"{name}, many"] = compare(run, many, faster)
        figures[name] = compare(run, few, contenders)
    plot(figures["sst-texts"], RESULTS / "bench/explain.png")
    return figures


def plot(found: dict[str, Any], path: Path) -> None:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, point in found["explainers"].items():
        colour = "#c25700" if name == "extractor" else "#1565c0" if name in OURS else "#59636e"
        place = point["ms"], point["f"]
        axes.plot(*place, "o" if name in OURS else "s", color=colour)
        offset = 0, LABEL_HEIGHTS.get(name, 7)
        axes.annotate(name, place, offset, textcoords="offset points", ha="center", color=colour)
    axes.set_xscale("log")
    axes.margins(0.1, 0.15)
    axes.set_xlabel(f"milliseconds a text, on {found['rows']} SST sentences (squares: not ours)")
    axes.set_ylabel("comprehensiveness less sufficiency")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
