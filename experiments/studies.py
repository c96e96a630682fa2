"""The paper's studies: the runs that each needs, and its tables and figure. reproduce.py trains and
writes them.

Table and figure numbers are those of the first author's thesis.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import metrics
from settings import MINILM, Settings


@dataclass(frozen=True)
class Run:
    """How a run differs from the preset's REFER."""

    size: str = "esnli"  # a key of reproduce.SIZES
    method: str = "refer"
    faithfulness: float | None = None
    plausibility: float | None = None
    estimator: str = "aimle"
    highlights: float = 1.0
    seed: int = 0
    effect: float | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)[1:]
            if getattr(self, f.name) != f.default
        }

    @property
    def name(self) -> str:
        rest = (f"{key}-{value}" for key, value in self.settings.items() if key != "method")
        return "-".join([self.size, self.method, *rest])


KS = (10, 20, 30, 40, 50, 60, 70, 80, 90)
OUT_OF_DISTRIBUTION = {
    "MNLI": "--dataset mnli",
    "HANS": "--dataset hans",
    "e-MNLI": "--dataset $REFER_DATA/emnli/emnli.csv",
    "MNLI-Original": "--dataset $REFER_DATA/mnli-contrast/mnli_contrast_original.jsonl",
    "MNLI-Contrast": "--dataset $REFER_DATA/mnli-contrast/mnli_contrast_contrast.jsonl",
    "cad": "--dataset cad",
}
SCORES = (
    OUT_OF_DISTRIBUTION
    | {  # score.py's flags. Every run also has "test", or else only "validation"
        "audit": "--audit",
        "ig": "--audit --explainer ig --steps 20",
        "loo": "--explainer loo",
        "gate": "--explainer gate",
        "sample": "--eval-size 30",  # of long texts, where leave-one-out takes 800 passes each
        "sample loo": "--eval-size 30 --explainer loo",
        "other k": "--k " + " ".join(map(str, KS)),
    }
)
SLOW_EXPLAINERS = ("gate", "loo", "ig", "lime", "shap")
BESIDE_SLOW = {  # for a classifier from elsewhere: each explainer on the same rows
    f"{dataset} {name}": f"--dataset {dataset} --eval-size {rows}"
    + ("" if name == "own" else f" --explainer {name}")
    for dataset, rows in (("sst-texts", 500), ("movie-sentences", 200))
    for name in ("own", *SLOW_EXPLAINERS)
}
SCORES |= BESIDE_SLOW
EXAMPLES = {  # the e-SNLI test rows of Tables 6.4 and 6.7, to be explained
    "cart": (
        "A man in green pants and blue shirt pushing a cart.",
        "A woman is smoking a cigarette.",
    ),
    "mug": (
        "a woman wearing a pink tank top holding a mug of liquid",
        "A woman in a blue tank top holding a car.",
    ),
}
EXAMPLE_KS = (20, 30, 40, 50, 60)
REFER, BARE = Run(), Run(faithfulness=0, plausibility=0)  # with and without the explanation losses

Results = Callable[[Run], dict[str, Any]]  # a run's result file


@dataclass(frozen=True)
class Study:
    title: str
    needs: Sequence[tuple[Run, str]]  # runs, and a score of each
    show: Callable[[Results, Path], str]  # it may draw a figure at the path

    def page(self, results: Results, figure: Path) -> str:
        run, score = self.needs[0]
        given, rows = results(run)["settings"], results(run)[score].get("rows")
        length = (
            f"{given['max_steps']} steps"
            if given["max_steps"]
            else f"at most {given['epochs']} epochs"
        )
        dtypes = " or ".join(sorted({results(each)["settings"]["dtype"] for each, _ in self.needs}))
        how = f"`{given['dataset']}`, {given['encoder']}, {length} in {dtypes}"
        how += f", scored on {rows:,} rows." if rows else "."
        return (
            f"# {self.title}\n\n{how} `experiments/reproduce.py` wrote this "
            f"page.\n\n{self.show(results, figure)}\n"
        )


# Tables and figures ----------------------------------------------------------------------------

HEADINGS = ["accuracy", "comp", "suff", "token F1", "AUPRC"]
CONVENTION = (
    "Comp and suff are means over k = 1, 5, 10, 20 and 50. Token F1 is of words, at k = 50."
)
PAPERS_AUPRC = "AUPRC is in the paper's convention: over word pieces, by the trapezoid rule."
UNTRAINED = (
    "Without the explanation losses nothing trains the extractor, so its ranking is arbitrary."
)

RANDOM = {"random comp": "comp", "random suff": "suff", "random AUPRC": "auprc"}


def betas(results: Results, paper: Run, ours: Run) -> str:
    """The authors' beta starts at 0 and moves by 0.0001 a backward pass, which a short run may not
    be enough for.
    """
    theirs, default = (results(run)["beta"] for run in (paper, ours))
    return (
        f"AIMLE's beta ended at {theirs:.3f} with the authors' "
        f"settings, and at {default:.2f} with ours."
    )


def usual(figures: Mapping[str, Any]) -> list[Any]:
    return [figures.get(key, "") for key in ("accuracy", "comp", "suff", "token_f1", "auprc")]


def by_chance(figures: Mapping[str, Any]) -> list[float]:
    return [figures["random"][key] for key in RANDOM.values()]


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [
        [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows
    ]
    return "\n".join(
        "| " + " | ".join(line) + " |" for line in (headings, ["---"] * len(headings), *cells)
    )


def draw(
    path: Path, label: str, ticks: Sequence[Any], series: Mapping[str, Any], bars: bool = False
) -> str:
    figure, places = Figure((8, 4), layout="constrained"), np.arange(len(ticks))
    axes = figure.subplots()
    for i, (name, values) in enumerate(series.items()):
        if bars:
            axes.bar(
                places + 0.8 * ((i + 0.5) / len(series) - 0.5),
                values,
                0.8 / len(series),
                label=name,
            )
        else:
            axes.plot(places, values, "o-", label=name)
    axes.set_xticks(
        places, map(str, ticks), rotation=35 if bars else 0, ha="right" if bars else "center"
    )
    axes.set_xlabel(label)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=90, metadata={"Software": None})
    return f"![{', '.join(series)} by {label}]({path.name})"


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
    for method, a_f, a_p, effect in (("refer-paper", 1, 1, None),)
    for guided, estimator in product((False, True), ("aimle", "none"))
}


def gradient(results: Results, _: Path) -> str:
    rows = []
    for (method, guided, estimator), seeds in ABLATIONS.items():
        tests = [results(run)["test"] for run in seeds]
        values = np.array([[*usual(test), *by_chance(test)] for test in tests])
        cells = over_seeds(values.tolist())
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
    label, values = "training rows with a highlight", [usual(run["test"]) for run in found]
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
    label, values = "faithfulness, plausibility", [usual(figures) for figures in found]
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
    figures, example = results(REFER)["other k"], results(REFER)["mug"]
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


# 4. Out of distribution, and 5. the best run ---------------------------------------------------

RECIPES = ("plausible", "accurate", "hatexplain", "whole-hatexplain")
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


def best(results: Results, _: Path) -> str:
    found = results(Run("best"))
    test, minutes = found["test"], found["train"]["seconds"] / 60
    rows = [["here", test["macro_f1"], test["paper"]["token_f1"], test["paper"]["auprc"]]]
    shown = table(
        ["", "macro F1", "token F1", "AUPRC"], [*rows, ["the paper", 0.9113, 0.8126, 0.8713]]
    )
    note = (
        f"Accuracy is {test['accuracy']:.4f}. Training took "
        f"{minutes:.0f} minutes on {found['hardware']}."
    )
    note += " The paper trains BigBird-base on all 549,000 rows of `esnli`."
    return f"{shown}\n\nToken F1 and AUPRC are in the paper's convention. {note}"


# 6. Our extractor against leave-one-out --------------------------------------------------------

DEFINITION = (
    "F is comprehensiveness less sufficiency, as means over k = 1, 5, 10, 20 and 50. The judge's F "
    "is by its own probabilities, at k = 50."
)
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


def f_of(figures: Mapping[str, Any], prefix: str = "") -> float:
    return figures[f"{prefix}comp"] - figures[f"{prefix}suff"]


def over_seeds(values: Sequence[Sequence[float]]) -> list[str]:
    """Each column's mean, and with several seeds its standard deviation."""
    cells = [f"{mean:.3f}" for mean in np.mean(values, 0)]
    if len(values) == 1:
        return cells
    return [f"{cell} ± {sd:.3f}" for cell, sd in zip(cells, np.std(values, 0, ddof=1), strict=True)]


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
        cells = over_seeds(list(map(figures, found)))
        rows.append(["yes" if guided else "no", teachers, *cells, verdicts])
    headings = ["highlights", "faithfulness is taught by", "accuracy", "F", "F of `loo`"]
    headings += ["F of `gate`", "AUPRC", "the judge's F", "audit"]
    note = f"± is the standard deviation over three seeds; other rows are seed 0. {PAPERS_AUPRC}"
    return f"{table(headings, rows)}\n\n{DEFINITION} {note}"


def trade_off(results: Results, figure: Path) -> str:
    found = [results(run) for run in PLAUSIBILITIES.values()]
    series = {
        "F": [f_of(each["test"]) for each in found],
        "F of leave-one-out": [f_of(each["loo"]) for each in found],
        "AUPRC": [each["test"]["paper"]["auprc"] for each in found],
        "accuracy": [each["test"]["accuracy"] for each in found],
    }
    numbers = table(
        ["`--plausibility`", *series], zip(PLAUSIBILITIES, *series.values(), strict=True)
    )
    picture = draw(figure, "--plausibility", list(PLAUSIBILITIES), series)
    return "\n\n".join([numbers, PAPERS_AUPRC, picture])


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


def tested(runs: Iterable[Run], score: str = "test") -> list[tuple[Run, str]]:
    return [(run, score) for run in runs]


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
    "best": Study("The best run", tested(map(Run, RECIPES)), best),
    "classifier": Study(
        "An extractor for a classifier from elsewhere",
        list(product([Run("fitted")], BESIDE_SLOW)),
        best,
    ),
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
