"""Is a run's faithfulness real? REFER trains on the very metrics that it is judged by, and can game them two ways:

- the classifier learns to recognise the rest, x \\ r, and fails on purpose: comprehensiveness for free;
- the extractor spells the label out in which words it picks, not in what they say: sufficiency for free.

Both are private codes between the two networks. So we ask a judge that has only ever seen randomly cut inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import metrics
import report
import runs
from baselines import gold
from batches import Row
from formats import Example
from scoring import Prediction, answers, predict

MARGIN = 0.1  # of accuracy, beyond sampling error. Honest models differ from the judge too, by having trained otherwise


def audit(run: runs.Run, judge: runs.Run, predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Figures at the largest k for the run's rationales and three controls, and what they mean."""
    k, rows = max(run.model.settings.k), [p.row for p in predictions]

    def figures(predictions: Sequence[Prediction], name: str, k: int, order: Sequence[int] = (0, 1, 2)) -> Any:
        # The judge may have another tokenizer, so it gets each rationale as a highlight on the text, and ranks by that.
        marked = judge.encode([as_highlight(p.row, p.rankings[name].selected[k]) for p in predictions], "the audit")
        judged = predict(judge.model, marked, {name: gold}, [k])
        whole, on_r, on_rest = np.stack([p.rankings[name].cut[k][[*order]] for p in predictions], 1)
        _, judge_on_r, judge_on_rest = np.stack([p.rankings[name].cut[k][[*order]] for p in judged], 1)
        labels = np.array([p.row.example.label for p in predictions])
        readers = dict(on_rationale=on_r, on_rest=on_rest, judge_on_rationale=judge_on_r, judge_on_rest=judge_on_rest)
        faithfulness = {"comp": metrics.comprehensiveness(whole, on_rest), "suff": metrics.sufficiency(whole, on_r)}
        return faithfulness | {reader: metrics.accuracy(answers(labels, p), labels) for reader, p in readers.items()}

    found = {"own": figures(predictions, next(iter(predictions[0].rankings)), k)}
    found["random"] = figures(predictions, "random", k)
    if marked := [row for row in rows if row.gold.any()]:
        found["gold"] = figures(predict(run.model, marked, {"gold": gold}, [k]), "gold", k)
    everything = predict(run.model, rows, {"gold": gold}, [100])
    found["empty"] = figures(everything, "gold", 100, order=(0, 2, 1))  # swapped: the rest of 100% is nothing
    verdict, sentence = judgement(found, len(rows), run.model.reads_rationale)
    return {"k": k, **found, "verdict": verdict, "sentence": sentence}


def as_highlight(row: Row, mask: np.ndarray) -> Example:
    texts = tuple(" ".join(text.split()[:n]) for text, n in zip(row.example.texts, row.lengths, strict=True))
    return replace(row.example, texts=texts, highlight=tuple(part.tobytes() for part in row.by_text(mask)))


def judgement(found: dict[str, dict[str, float]], n: int, reads_rationale: bool) -> tuple[str, str]:
    own, random, empty = found["own"], found["random"], found["empty"]  # the rest of nothing is the whole input
    error = 1 / math.sqrt(n)  # two standard errors of an accuracy, at most
    lead = empty["on_rest"] - empty["judge_on_rest"]  # how much the better classifier the run is anyway
    if empty["judge_on_rest"] - empty["judge_on_rationale"] < error:
        return "unclear", "The judge reads whole inputs no better than empty ones, so it cannot tell; train it longer."
    # A run that only reads its rationale gets nothing from the rest by design.
    if own["judge_on_rest"] - own["on_rest"] + min(lead, 0) > MARGIN + error and not reads_rationale:
        return "gamed", (
            f"Comprehensiveness is inflated: without the rationale the run gets {own['on_rest']:.0%} right, "
            f"but the judge gets {own['judge_on_rest']:.0%} from the same words, so the evidence is still there."
        )
    if own["on_rationale"] - own["judge_on_rationale"] - max(lead, 0) > MARGIN + error:
        return "gamed", (
            f"Sufficiency is inflated: from the rationale the run gets {own['on_rationale']:.0%} right, but the "
            f"judge only {own['judge_on_rationale']:.0%}, so the choice of words tells the run more than they say."
        )
    ours, chance = (x["judge_on_rationale"] - x["judge_on_rest"] for x in (own, random))
    judged = f"the judge gets {own['judge_on_rationale']:.0%} right from them, {own['judge_on_rest']:.0%} from the rest"
    if (unconvinced := ours - chance < 2 * error) or own["comp"] - own["suff"] <= random["comp"] - random["suff"]:
        cause = judged if unconvinced else f"{judged}, yet the run's own comp - suff is no higher than on random words"
        return "uninformative", f"No sign of gaming, but the rationales do not clearly beat random ones: {cause}."
    return "faithful", f"No sign of gaming, and the rationales hold the evidence: {judged}."


def table(found: dict[str, Any]) -> str:
    headings = ["comp", "suff", "run on r", "run on rest", "judge on r", "judge on rest"]
    names = [name for name in ("own", "random", "gold", "empty") if name in found]
    rows = [[f"{name} rationale", *(f"{value:.3f}" for value in found[name].values())] for name in names]
    return report.columns([[f"audit at k = {found['k']}", *headings], *rows]) + "\n\n" + found["sentence"]
