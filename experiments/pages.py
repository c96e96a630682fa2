"""The tables, figures and notes that the studies' pages share."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

HEADINGS = ["accuracy", "comp", "suff", "token F1", "AUPRC"]
CONVENTION = (
    "Comp and suff are means over k = 1, 5, 10, 20 and 50. Token F1 is of words, at k = 50."
)
DEFINITION_OF_F = "F is comprehensiveness less sufficiency, as means over k = 1, 5, 10, 20 and 50."
PAPERS_AUPRC = "AUPRC is in the paper's convention: over word pieces, by the trapezoid rule."
UNTRAINED = (
    "Without the explanation losses nothing trains the extractor, so its ranking is arbitrary."
)

RANDOM = {"random comp": "comp", "random suff": "suff", "random AUPRC": "auprc"}


def usual(figures: Mapping[str, Any]) -> list[Any]:
    return [figures.get(key, "") for key in ("accuracy", "comp", "suff", "token_f1", "auprc")]


def f_of(figures: Mapping[str, Any], prefix: str = "") -> float:
    return figures[f"{prefix}comp"] - figures[f"{prefix}suff"]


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
    figure = Figure((8, 4), layout="constrained")
    places = np.arange(len(ticks))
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


def over_seeds(values: Sequence[float]) -> str:
    """The mean, and with several seeds the standard deviation."""
    spread = f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else ""
    return f"{np.mean(values):.3f}{spread}"
