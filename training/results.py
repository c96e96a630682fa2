"""A run's figures: on validation rows, to choose its weights, and at its end on the test rows."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import metrics
import runs
import scoring
from files import reading, write_json, write_text
from formats import Row, collate, within_budget
from hardware import autocast, ranks
from method import Method

ENOUGH_HIGHLIGHTS = 20  # validation rows. On fewer, AUPRC is mostly noise
AUTO_ROWS = 1000  # of the validation rows, that choose the threshold of --k auto
AUTO_KS = (5, 10, 20, 25)  # with no highlights to go by, a rationale starts out short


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
    total = figures.get("accuracy", 0.0) + 1 / figures.get("perplexity", math.inf)
    if settings.faithfulness:
        total += np.mean([(at["comp"] - at["suff"]) / 2 for at in figures["by_k"].values()]).item()
    if highlights_count(model, rows) or (settings.old_labels and settings.plausibility):
        total += figures.get("auprc", 0.0)
    return {"score": total} | figures


def highlights_count(model: Method, rows: list[Row]) -> bool:
    """With no plausibility loss, highlights must not even choose the weights. Nor may a handful."""
    enough = sum(bool(row.example.highlight) for row in rows) >= ENOUGH_HIGHLIGHTS
    return enough and model.settings.plausibility > 0


def partly_marked(row: Row) -> bool:
    """A highlight of every word, as in a third of CoS-E, would teach --k auto to take them all."""
    return bool(row.example.highlight) and not row.gold.all()


def choose_threshold(model: Method, rows: list[Row], folder: Path) -> None:
    """Where --k auto starts from (scoring/auto.py). It is kept with the run."""
    if not (explainers := scoring.pick_explainers(model)):
        return
    rows = rows[:: math.ceil(len(rows) / AUTO_ROWS)]
    guided = highlights_count(model, list(filter(partly_marked, rows)))
    predictions = scoring.predict(model, rows, explainers, () if guided else AUTO_KS)
    every_score = np.concat([p.ranking.scores for p in predictions])
    every_score = every_score[np.isfinite(every_score)]  # of the words that were read

    if guided:  # the one that agrees best with people
        marked = [p for p in predictions if partly_marked(p.row)]
        gold = [p.row.gold for p in marked]
        # Evenly spaced, for the best may lie in a gap between the scores.
        lowest, highest = np.percentile(every_score, [1, 99.9])
        candidates = np.linspace(lowest, highest, 50)
        f1s = [metrics.token_f1([p.ranking.scores > t for p in marked], gold) for t in candidates]
        best = candidates[np.equal(f1s, max(f1s))]
        threshold = best[len(best) // 2]  # of several, the middle one
    else:  # the most faithful one, less the share of the words that it takes
        by_k = scoring.overall(predictions, model)["by_k"]
        k = max(AUTO_KS, key=lambda k: by_k[str(k)]["comp"] - by_k[str(k)]["suff"] - k / 100)
        threshold = np.percentile(every_score, 100 - k)

    model.settings = replace(model.settings, threshold=float(threshold))
    if ranks.MAIN:
        runs.save_threshold(folder, float(threshold))


def finish(model: Method, rows: list[Row], title: str, speed: dict, folder: Path) -> None:
    """Score the test rows, write the page and metrics.json, and print some of each."""
    settings = model.settings
    predictions = scoring.test(model, rows, scoring.pick_explainers(model))
    figures = scoring.score(model, predictions, title)
    sizes = scoring.usual_sizes(model)
    if ranks.MAIN:
        heading = f"{settings.method} on {title}"
        write_text(folder / runs.PAGE, scoring.study_page(heading, predictions, model, sizes))
        write_json(folder / runs.METRICS, {"dataset": title, "train": speed, "test": figures})
        runs.tidy(folder)

    print(
        "trained in {seconds:.0f} s, {examples_per_second:.1f} examples a second\n".format(**speed)
    )
    print(scoring.table(title, settings.method, figures, settings.k))
    for i in np.random.default_rng(0).permutation(len(rows))[:3]:  # not the best ones
        explanation = scoring.Explanation(predictions[i], model.schema.labels, sizes)
        print("\n" + explanation.text(limit=100))
    print(f"\nmore in {folder / runs.PAGE}")


def show_again(folder: Path) -> None:
    settings = runs.describe(folder)[0]
    with reading(folder / runs.METRICS, runs.RESTORE):
        results = json.loads((folder / runs.METRICS).read_bytes())
        table = scoring.table(results["dataset"], settings.method, results["test"], settings.k)
    runs.tidy(folder)
    print(f"{folder} has already finished\n\n{table}")
