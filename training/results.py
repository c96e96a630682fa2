"""A run's figures: on validation rows, to choose its weights, and at its end on the test rows."""

import json
import math
from pathlib import Path

import numpy as np
import torch

import runs
import scoring
from files import reading, write_json, write_text
from formats import Row, collate, within_budget
from hardware import autocast, ranks
from method import Method

PAGE_ROWS = 50
ENOUGH_HIGHLIGHTS = 20  # validation rows. On fewer, AUPRC is mostly noise


@torch.no_grad()
def validate(model: Method, rows: list[Row]) -> dict:
    """The validation figures, and as "score" the sum of those that the run trains for."""
    settings = model.eval().settings
    if model.stage != list(model.stages)[-1]:  # it cannot answer yet, so its loss decides
        mine = ranks.share(sorted(rows, key=lambda row: row.size))
        with autocast(settings.device, settings.dtype):
            losses = [
                model.loss(collate(part, settings.device, rows))["loss"].item()
                for part in within_budget(mine, settings.batch_tokens)
            ]
        return {"score": -sum(ranks.gather(losses))}

    explains = settings.faithfulness or settings.plausibility
    explainers = scoring.pick_explainers(model) if explains else {}
    cuts = settings.k if settings.faithfulness else ()
    figures = scoring.overall(scoring.predict(model, rows, explainers, cuts), model)

    # For a method that writes, not BLEU, on which copying the input scores well.
    total = figures["accuracy"] + 1 / figures.get("perplexity", math.inf)
    if settings.faithfulness:
        total += np.mean([(at["comp"] - at["suff"]) / 2 for at in figures["by_k"].values()]).item()
    # With no plausibility loss, highlights must not even choose the weights. Nor may a handful.
    enough = figures.get("highlighted_rows", 0) >= ENOUGH_HIGHLIGHTS or settings.old_labels
    if settings.plausibility and enough:
        total += figures.get("auprc", 0.0)
    return {"score": total} | figures


def finish(model: Method, rows: list[Row], title: str, speed: dict, folder: Path) -> None:
    """Score the test rows, write the page and metrics.json, and print some of each."""
    settings = model.settings
    predictions = scoring.test(model, rows, scoring.pick_explainers(model))
    figures = scoring.score(model, predictions)
    drawn = np.random.default_rng(0).permutation(len(rows))[:PAGE_ROWS]  # not the best ones
    shown = [scoring.Explanation(predictions[i], model.schema.labels, settings.k) for i in drawn]
    if ranks.MAIN:
        heading = f"{settings.method} on {title}: {len(shown)} test rows"
        write_text(folder / runs.PAGE, scoring.page(heading, shown))
        write_json(folder / runs.METRICS, {"dataset": title, "train": speed, "test": figures})
        runs.tidy(folder)

    print(
        "trained in {seconds:.0f} s, {examples_per_second:.1f} examples a second\n".format(**speed)
    )
    print(scoring.table(title, settings.method, figures, settings.k))
    for explanation in shown[:3]:
        print("\n" + explanation.text(limit=100))
    print(f"\nmore in {folder / runs.PAGE}")


def show_again(folder: Path) -> None:
    settings = runs.describe(folder)[0]
    with reading(folder / runs.METRICS, runs.RESTORE):
        results = json.loads((folder / runs.METRICS).read_bytes())
        table = scoring.table(results["dataset"], settings.method, results["test"], settings.k)
    runs.tidy(folder)
    print(f"{folder} has already finished\n\n{table}")
