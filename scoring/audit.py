"""Is a run's faithfulness real? REFER trains on the metrics that judge it, and can game them:

- the classifier learns to recognise the rest, and fails on purpose: comprehensiveness for free;
- the extractor spells the label out in which words it picks, not in what they say: sufficiency.

Both are private codes between the two networks. So we ask a judge, a classifier that has only ever
seen inputs that were cut at random.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

import metrics
from baselines import EXPLAINERS
from formats import Example, Row, collate, within_budget
from hardware import autocast
from runs import Run
from scoring.figures import Figures, answers, faithfulness
from scoring.predictions import Prediction, predict, probabilities
from scoring.report import columns

# Of accuracy, beyond sampling error. Honest models differ from the judge too: they trained
# otherwise.
MARGIN = 0.1
READERS = ("on_rationale", "on_rest", "judge_on_rationale", "judge_on_rest")


def audit(run: Run, judge: Run, predictions: list[Prediction]) -> Figures:
    """Figures at the largest k for the run's rationales and three controls, and what they mean."""
    k = max(run.model.settings.k)
    rows = [p.row for p in predictions]
    gold = np.array([row.example.label for row in rows])
    nothing = [as_highlight(row, np.zeros_like(row.gold)) for row in rows]
    judged_empty = read_highlights(judge, nothing)  # the rest of nothing is the whole input

    def figures(ours: ndarray, theirs: ndarray, among: ndarray) -> Figures:
        """From the run's probabilities on x, r and the rest, and the judge's on the last two."""
        right = [
            metrics.accuracy(answers(gold[among], p), gold[among]) for p in (*ours[1:], *theirs)
        ]
        by_judge = faithfulness(judged_empty[1][among], *theirs)
        return (
            faithfulness(*ours)
            | dict(zip(READERS, right, strict=True))
            | {f"judge_{name}": value for name, value in by_judge.items()}
        )

    def check(predictions: list[Prediction], name: str, among: ndarray) -> Figures:
        ours = np.stack([p.rankings[name].cut[k] for p in predictions], 1)
        examples = [as_highlight(p.row, p.rankings[name].selected[k]) for p in predictions]
        return figures(ours, read_highlights(judge, examples), among)

    every_row = np.arange(len(rows))
    own = next(iter(predictions[0].rankings))
    found = {"own": check(predictions, own, every_row)}
    found["random"] = check(predictions, "random", every_row)
    marked = np.flatnonzero([row.gold.any() for row in rows])
    if len(marked):
        by_people = predict(run.model, [rows[i] for i in marked], {"gold": EXPLAINERS["gold"]}, [k])
        found["gold"] = check(by_people, "gold", marked)
    whole = np.stack([p.probabilities for p in predictions])
    empty = np.stack([whole, *read_highlights(run, nothing)])
    found["empty"] = figures(empty, judged_empty, every_row)
    verdict, sentence = judgement(found, len(rows), run.model.reads_rationale)
    return {"k": k, **found, "verdict": verdict, "sentence": sentence}


@torch.no_grad()
def read_highlights(run: Run, examples: list[Example]) -> ndarray:
    """The probabilities on each highlight alone, and on the rest: (2, N, C).

    Rationales travel as highlights, because the judge may have another tokenizer.
    """
    settings = run.model.settings
    rows = run.encode(examples, "the audit")
    order = np.argsort([row.size for row in rows], stable=True)
    found = []
    with autocast(settings.device, settings.dtype):
        for part in within_budget([rows[i] for i in order], settings.batch_tokens):
            batch = collate(part, settings.device)
            r = batch.gold.float()
            logits = torch.stack([run.model.task(batch, r), run.model.task(batch, 1 - r)])
            found.append(probabilities(logits))
    return np.concat(found, axis=1)[:, order.argsort()]


def as_highlight(row: Row, mask: np.ndarray) -> Example:
    """The words that the run read, with `mask` as their highlight."""
    texts = []
    highlight = []
    for words, marks, n in zip(
        row.example.words, row.by_text(mask, False), row.lengths, strict=True
    ):
        last = words[n - 1]
        texts.append(last.string[: last.end()])
        highlight.append(marks[:n].tobytes())
    return replace(row.example, texts=tuple(texts), highlight=tuple(highlight))


def judgement(found: dict[str, Figures], n: int, reads_rationale: bool) -> tuple[str, str]:
    """The verdict, and a sentence that gives its grounds."""
    own = found["own"]
    random = found["random"]
    on_r, on_rest, judge_on_r, judge_on_rest = (own[reader] for reader in READERS)
    # The rest of an empty rationale is the whole input.
    _, on_whole, judge_on_nothing, judge_on_whole = (found["empty"][reader] for reader in READERS)
    error = 1 / math.sqrt(n)  # two standard errors of an accuracy, at most
    lead = on_whole - judge_on_whole  # how much the better classifier the run is anyway

    if judge_on_whole - judge_on_nothing < error:
        return "unclear", (
            "The judge reads whole inputs no better than empty ones, so it cannot tell; "
            "train it longer."
        )
    # A run that only reads its rationale gets nothing from the rest by design.
    if judge_on_rest - on_rest + min(lead, 0) > MARGIN + error and not reads_rationale:
        return "gamed", (
            f"Comprehensiveness is inflated: without the rationale the run gets {on_rest:.0%} "
            f"right, but the judge gets {judge_on_rest:.0%} from the same words, so the evidence "
            "is still there."
        )
    if on_r - judge_on_r - max(lead, 0) > MARGIN + error:
        return "gamed", (
            f"Sufficiency is inflated: from the rationale the run gets {on_r:.0%} right, but the "
            f"judge only {judge_on_r:.0%}, so the choice of words tells the run more than they say."
        )

    grounds = f"the judge gets {judge_on_r:.0%} right from them, {judge_on_rest:.0%} from the rest"
    weak = "No sign of gaming, but the rationales do not clearly beat random ones"
    by_chance = random["judge_on_rationale"] - random["judge_on_rest"]
    if judge_on_r - judge_on_rest - by_chance < 2 * error:
        return "uninformative", f"{weak}: {grounds}."
    if own["comp"] - own["suff"] <= random["comp"] - random["suff"]:
        return "uninformative", (
            f"{weak}: {grounds}, yet the run's own comp - suff is no higher than on random words."
        )
    return "faithful", f"No sign of gaming, and the rationales hold the evidence: {grounds}."


def table(found: Figures) -> str:
    headings = ["comp", "suff", "run on r", "run on rest", "judge on r", "judge on rest"]
    headings += ["judge's comp", "judge's suff"]
    rows = [[f"audit at k = {found['k']}", *headings]]
    for name, figures in found.items():
        if isinstance(figures, dict):
            rows.append([f"{name} rationale", *(f"{value:.3f}" for value in figures.values())])
    return columns(rows) + "\n\n" + found["sentence"]
