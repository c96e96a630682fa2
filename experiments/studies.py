"""The paper's studies: the runs that each needs, and its tables and figure.

reproduce.py trains and writes them. Table and figure numbers are those of the first
author's thesis.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import metrics
from pages import (
    CONVENTION,
    DEFINITION_OF_F,
    HEADINGS,
    RANDOM,
    UNTRAINED,
    by_chance,
    draw,
    f_of,
    over_seeds,
    table,
    usual,
)
from plan import BARE, EXAMPLE_KS, KS, OUT_OF_DISTRIBUTION, REFER, Results, Run, Study, tested
from settings import MINILM


def betas(results: Results, paper: Run, ours: Run) -> str:
    """The authors' beta starts at 0 and moves by 0.0001 a backward pass, which a short run may not
    be enough for.
    """
    theirs, default = (results(run)["beta"] for run in (paper, ours))
    return (
        f"AIMLE's beta ended at {theirs:.3f} with the authors' "
        f"settings, and at {default:.2f} with ours."
    )


# 1. The comparison -----------------------------------------------------------------------------


def as_printed(name: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    """A row as the paper's table would have it.

    Its baselines are as UNIREX published them: means over five k.
    """
    keys = (
        ("token_f1", "auprc", "comp", "suff") if name.startswith("REFER") else ("token_f1", "auprc")
    )
    return {**figures} | {key: figures["paper"][key] for key in keys}


def comparison(size: str, title: str, task: str) -> Study:
    """The paper's +F and +P are a weight of 1 on faithfulness and on plausibility."""
    methods = {"AA (IG)": Run(size, "plain")}
    for suffix, weight in (("", None), ("+P", 1)):
        methods |= {
            name.upper() + suffix: Run(size, name, plausibility=weight)
            for name in ("sgt", "fresh", "a2r")
        }
    methods |= {
        "UNIREX (DLM+P)": Run(size, "unirex-dlm", 0, 1),
        "UNIREX (DLM+FP)": Run(size, "unirex-dlm", 1, 1),
        "UNIREX (SLM+FP)": Run(size, "unirex-slm", 1, 1),
        "REFER+P": Run(size, "refer-paper", 0, 1),
        "REFER+F": Run(size, "refer-paper", 1, 0),
        "REFER+FP": Run(size, "refer-paper", 1, 1),
        "our default": Run(size),
    }
    needs = [(run, "ig" if run.method == "plain" else "audit") for run in methods.values()]

    def columns(found: Sequence[Mapping[str, Any]]) -> list[np.ndarray]:
        return [
            np.array([figures[key] for figures in found])
            for key in ("comp", "suff", "token_f1", "auprc", task)
        ]

    def show(results: Results, figure: Path) -> str:
        found = [results(run)[score] for run, score in needs]
        raw = columns(found)
        gains = {name.upper(): values for name, values in metrics.nrg(*raw).items()}
        audits = [figures["audit"] for figures in found]
        judged = [
            f"{a['own']['judge_on_rationale']:.2f} / {a['own']['judge_on_rest']:.2f}"
            for a in audits
        ]
        headings = [
            "",
            *HEADINGS[1:],
            task.replace("_f1", " F1"),
            *gains,
            "judge on r / rest",
            "audit",
        ]
        rows = zip(
            methods, *raw, *gains.values(), judged, (a["verdict"] for a in audits), strict=True
        )
        chance = audits[-1]["random"]
        printed = [as_printed(name, figures) for name, figures in zip(methods, found, strict=True)]
        mixed = dict(zip(methods, metrics.nrg(*columns(printed))["cnrg"], strict=True))
        smooths = results(methods["our default"])["settings"]["smoothing"]
        smoothing = (
            "Our default smooths its labels, so its probabilities have less far to fall. "
            if smooths
            else ""
        )
        note = (
            f"{CONVENTION} The gains are over these {len(methods)} rows. The "
            "judge's accuracy is at k = 50; on random "
            f"halves it is {chance['judge_on_rationale']:.2f} / {chance['judge_on_rest']:.2f}. "
            "Integrated gradients have a completeness gap of "
            f"{found[0]['completeness_gap']:.1%}. FRESH and A2R have "
            "suff 0 by construction, and their comp is the fall to an empty "
            "input. REFER+P and UNIREX (DLM+P) are one "
            f"method: with no faithfulness loss, there is no gradient through top-k. {smoothing}"
            f"{betas(results, methods['REFER+FP'], methods['our default'])}\n\n"
            "The paper's table has plausibility in its own convention, and "
            "comp and suff in that for its three REFER "
            "rows and in ERASER's for the others. Scored that way, REFER+FP has a CNRG of "
            f"{mixed['REFER+FP']:.3f} and UNIREX (DLM+FP) of {mixed['UNIREX (DLM+FP)']:.3f}."
        )
        picture = draw(
            figure,
            "method",
            list(methods),
            {key: gains[key] for key in ("FNRG", "PNRG", "CNRG")},
            True,
        )
        return "\n\n".join([table(headings, rows), note, picture])

    return Study(title, needs, show)


# 2. What the end-to-end gradient buys ----------------------------------------------------------

ABLATIONS = {
    (method, guided, estimator): [
        Run("esnli", method, a_f, a_p if guided else 0, estimator, seed=s, effect=effect)
        for s in range(3)
    ]
    # With no effect loss, so that the estimator is all that carries faithfulness to the extractor.
    for method, a_f, a_p, effect in (("refer", None, None, 0), ("refer-paper", 1, 1, None))
    for guided, estimator in product((False, True), ("aimle", "none"))
}


def gradient(results: Results, _: Path) -> str:
    rows = []
    for (method, guided, estimator), seeds in ABLATIONS.items():
        tests = [results(run)["test"] for run in seeds]
        values = np.array([[*usual(test), *by_chance(test)] for test in tests])
        cells = map(over_seeds, values.T.tolist())
        rows.append([f"`{method}`", "yes" if guided else "no", estimator, *cells])
    headings = ["method", "highlights", "estimator", *HEADINGS, *RANDOM]
    note = (
        "With neither highlights nor an estimator, nothing trains the "
        "extractor. The two methods have different loss "
        "weights, so compare the estimators within each. "
    ) + betas(
        results, *(ABLATIONS[method, False, "aimle"][0] for method in ("refer-paper", "refer"))
    )
    return (
        f"{table(headings, rows)}\n\nMean and standard deviation "
        f"over three seeds. {CONVENTION} {note}"
    )


# 3. Looking closer at REFER --------------------------------------------------------------------

SHARES = {"0%": Run(plausibility=0)} | {
    f"{100 * x:g}%": Run(highlights=x) for x in (0.001, 0.01, 0.1, 0.2, 0.5, 1)
}
OTHER_K = [(REFER, "other k"), (REFER, "mug")]
GRID = [Run("grid", "refer", a_f, a_p) for a_f, a_p in product((0, 0.5, 1), repeat=2)]


def highlights(results: Results, figure: Path) -> str:
    found = [results(run) for run in SHARES.values()]
    label = "training rows with a highlight"
    values = [usual(run["test"]) for run in found]
    picture = draw(
        figure, label, list(SHARES), dict(zip(HEADINGS, np.transpose(values), strict=True))
    )
    rows = (
        [share, *row, run["settings"]["dtype"]]
        for share, row, run in zip(SHARES, values, found, strict=True)
    )
    note = (
        "Above 0%, all the validation highlights help to choose the "
        "weights, and the extractor has its full lr."
    )
    return "\n\n".join([table([label, *HEADINGS, "dtype"], rows), f"{CONVENTION} {note}", picture])


def at_half(figures: Mapping[str, Any]) -> dict[str, Any]:
    """With comp and suff at k = 50, as in Figure 6.2."""
    return (
        {**figures}
        | figures["by_k"]["50"]
        | {"random": figures["random"] | figures["random"]["by_k"]["50"]}
    )


def weights(results: Results, figure: Path) -> str:
    found = [at_half(results(run)["validation"]) for run in GRID]
    label = "faithfulness, plausibility"
    values = [usual(figures) for figures in found]
    pairs = [f"{run.faithfulness}, {run.plausibility}" for run in GRID]
    picture = draw(
        figure, label, pairs, dict(zip(HEADINGS, np.transpose(values), strict=True)), bars=True
    )
    rows = (
        [pair, *row, *by_chance(figures)]
        for pair, row, figures in zip(pairs, values, found, strict=True)
    )
    slow = results(GRID[0])["settings"]["unguided_lr"]
    note = (
        "These are validation rows, at k = 50. Where AIMLE alone teaches it, "
        f"the extractor has {slow:.0%} of its lr."
    )
    return "\n\n".join([table([label, *HEADINGS, *RANDOM], rows), f"{note} {UNTRAINED}", picture])


def marked(example: Mapping[str, Any], k: int) -> str:
    words = [
        (w["segment"], f"**{w['text']}**" if k in w["selected_at"] else w["text"])
        for w in example["words"]
    ]
    return " / ".join(
        " ".join(word for segment, word in words if segment == text) for text in (0, 1)
    )


def other_k(results: Results, figure: Path) -> str:
    figures = results(REFER)["other k"]
    example = results(REFER)["mug"]
    columns = {"token F1": "token_f1", "comp": "comp", "suff": "suff"}
    series = {name: [figures["by_k"][str(k)][key] for k in KS] for name, key in columns.items()}
    series["random token F1"] = [figures["random"]["by_k"][str(k)]["token_f1"] for k in KS]
    shown = table(
        ["k", "an e-SNLI test row, its rationale in bold"],
        ([k, marked(example, k)] for k in EXAMPLE_KS),
    )
    numbers = table(["k", *series], zip(KS, *series.values(), strict=True))
    return "\n\n".join([numbers, draw(figure, "k", KS, series), shown])


def example(results: Results, _: Path) -> str:
    found = {"without": results(BARE)["cart"], "with": results(REFER)["cart"]}
    rows = ([name, marked(explained, 30), explained["label"]] for name, explained in found.items())
    shown = table(
        ["explanation losses", "an e-SNLI test row, a contradiction, at k = 30", "predicted"], rows
    )
    return f"{shown}\n\n{UNTRAINED}"


def errors(results: Results, _: Path) -> str:
    test = results(REFER)["test"]
    groups = {name: test[name] for name in ("right", "wrong") if name in test}
    rows = (
        [name, figures["rows"], *usual(figures)[1:], *by_chance(figures)]
        for name, figures in groups.items()
    )
    return f"{table(['predictions', 'rows', *HEADINGS[1:], *RANDOM], rows)}\n\n{CONVENTION}"


# 4. Out of distribution, and 5. the recipes ----------------------------------------------------

SETS = ["test", *OUT_OF_DISTRIBUTION]


def ood(results: Results, _: Path) -> str:
    rows = []
    for name, (losses, run) in product(SETS, (("without", BARE), ("with", REFER))):
        if figures := results(run).get(name):
            others = figures["random"]["comp"], figures["macro_f1"], figures.get("consistency", "")
            rows.append(
                [
                    "e-SNLI" if name == "test" else name,
                    figures["rows"],
                    losses,
                    *usual(figures),
                    *others,
                ]
            )
    headings = [
        "",
        "rows",
        "explanation losses",
        *HEADINGS,
        "random comp",
        "macro F1",
        "consistency",
    ]
    note = (
        f"{CONVENTION} {UNTRAINED} MNLI-Original and MNLI-Contrast derive "
        "from SNLI, and the second keeps each row's "
        "label from before its edit, so its accuracy means little."
    )
    if results(REFER)["settings"]["encoder"] == MINILM:
        note += " all-MiniLM-L6-v2 saw SNLI and MNLI training pairs in its own training."
    return f"{table(headings, rows)}\n\n{note}"


RECIPES = {
    "e-SNLI, for agreement": Run("best"),
    "e-SNLI, for accuracy": Run("accurate"),
    "e-SNLI, with no highlights": Run("unguided", plausibility=0),
    "HateXplain": Run("hatexplain"),
}


def best(results: Results, _: Path) -> str:
    rows = []
    for aim, run in RECIPES.items():
        found = results(run)
        settings = found["settings"]
        test = found["test"]
        as_published = test.get("hatexplain", test["paper"])
        row = [aim, f"`{settings['dataset']}`", settings["encoder"], f"{test['rows']:,}"]
        row += [test["accuracy"], test["macro_f1"], f_of(test)]
        rows.append(row + [as_published.get(key, "") for key in ("token_f1", "iou_f1", "auprc")])
    headings = ["recipe", "data", "encoder", "test rows", "accuracy", "macro F1", "F"]
    shown = table([*headings, "token F1", "IOU F1", "AUPRC"], rows)
    note = "The last three columns are in the paper's convention, or in HateXplain's authors'."
    return f"{shown}\n\n{DEFINITION_OF_F} {note}"


STUDIES = {
    "esnli": comparison("esnli", "Every method on e-SNLI (Table 6.3, Figure 6.1)", "macro_f1"),
    "cose": comparison("cose", "Every method on CoS-E (Table 6.2)", "accuracy"),
    "gradient": Study("AIMLE against no estimator", tested(sum(ABLATIONS.values(), [])), gradient),
    "highlights": Study(
        "Highlights on a share of the rows (Figure 6.3)", tested(SHARES.values()), highlights
    ),
    "weights": Study("The loss weights on CoS-E (Figure 6.2)", tested(GRID, "validation"), weights),
    "k": Study("Trained at k = 50, used at other k (Figure 6.4, Table 6.7)", OTHER_K, other_k),
    "example": Study(
        "With and without the explanation losses (Table 6.4)",
        tested([REFER, BARE], "cart"),
        example,
    ),
    "errors": Study("Right against wrong predictions (Table 6.1)", tested([REFER]), errors),
    "ood": Study("Out of distribution (Tables 6.5, 6.6)", list(product((REFER, BARE), SETS)), ood),
    "best": Study("A recipe for each aim", tested(RECIPES.values()), best),
}
