"""What a study is: the runs that it needs, the scores that it wants of each, and its page."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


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
# score.py's flags. Beside these are "test", and on the validation rows "val" and "val loo". A run
# that is part of a search has only "validation".
SCORES = OUT_OF_DISTRIBUTION | {
    "audit": "--audit",
    "ig": "--audit --explainer ig --steps 20",
    "loo": "--explainer loo",
    "gate": "--explainer gate",
    "sample": "--eval-size 20",  # of long texts, where leave-one-out takes 800 passes each
    "sample loo": "--eval-size 20 --explainer loo",
    "other k": "--k " + " ".join(map(str, KS)),
}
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
REFER = Run()
BARE = Run(faithfulness=0, plausibility=0)  # without the explanation losses

Results = Callable[[Run], dict[str, Any]]  # a run's result file


@dataclass(frozen=True)
class Study:
    title: str
    needs: Sequence[tuple[Run, str]]  # runs, and a score of each
    show: Callable[[Results, Path], str]  # it may draw a figure at the path

    def page(self, results: Results, figure: Path) -> str:
        dtypes = " or ".join(sorted({results(each)["settings"]["dtype"] for each, _ in self.needs}))
        sizes = {run.size for run, _ in self.needs}
        how = self.size(results, dtypes) if len(sizes) == 1 else f"The runs are in {dtypes}."
        return (
            f"# {self.title}\n\n{how} `experiments/reproduce.py` wrote this "
            f"page.\n\n{self.show(results, figure)}\n"
        )

    def size(self, results: Results, dtypes: str) -> str:
        run, score = self.needs[0]
        given = results(run)["settings"]
        rows = results(run)[score].get("rows")
        length = (
            f"{given['max_steps']} steps"
            if given["max_steps"]
            else f"at most {given['epochs']} epochs"
        )
        how = f"`{given['dataset']}`, {given['encoder']}, {length} in {dtypes}"
        return how + (f", scored on {rows:,} rows." if rows else ".")


def tested(runs: Iterable[Run], score: str = "test") -> list[tuple[Run, str]]:
    return [(run, score) for run in runs]
