"""An explanation for a terminal, a browser and a spreadsheet. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

from files import printable
from scoring.result import Result, Word
from settings import AUTO, Size

SHADES = (231, 230, 229, 228, 227, 220, 214)  # of a terminal's 256 colours: white to orange
BLUE = 153
AGAINST = 0.25  # a word is shown as against the class from this share of the largest score up
STYLE = """
.refer { font: 16px/2.1 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 56em;
  margin: 1em auto; padding: .3em 1em; border-left: 5px solid #cfd6dd; overflow-wrap: anywhere }
.refer.wrong { border-color: #c62828 }
.refer.wrong header span { color: #c62828; font-weight: 600 }
.refer p, .refer h1, .refer h2 { margin: 0 }
.refer h2 { font-size: 1.1em }
.refer h1 { font-size: 1.3em }
.refer header, .refer small { color: #59636e }
.refer header b { color: #1b1b1b; margin-right: .5em }
.refer header span { float: right }
.refer p span { padding: 1px 2px; border-radius: 3px }
.refer .top { font-weight: 700; outline: 1px solid #a86500 }
.refer .against { font-style: italic }
.refer .scroll { overflow-x: auto }
.refer table { border-collapse: collapse; line-height: 1.6; overflow-wrap: normal; margin: .5em 0 }
.refer th, .refer td { padding: .1em .7em; text-align: right; border-bottom: 1px solid #cfd6dd }
.refer .gold { text-decoration: underline 3px #1565c0; text-underline-offset: 8px;
  text-decoration-skip-ink: none }
.refer .against::before { content: "\\2212" }
"""


def named(result: Result, label: str) -> str:
    """A label, and in multiple choice the answer that it stands for."""
    if len(result.choices) > 1:
        return f"{label}: {result.choices[list(result.probabilities).index(label)]}"
    return label


def by_text(words: list[Word]) -> list[list[tuple[str, Word, float]]]:
    """Each text's words, with any space before each, and its heat in this example.

    That is from 0 to 1 by its score, or down to -1 by its effect if that is against the class.
    """
    scores = [word.score for word in words if word.score is not None] or [0.0]
    effects = [word.effect for word in words if word.effect is not None]
    low = 0 if effects else min(scores)  # only a ranking for a class has a true zero
    spread = max(abs(value - low) for value in scores + effects) or 1
    texts: list[list[tuple[str, Word, float]]] = [[] for _ in range(words[-1].segment + 1)]
    for word in words:
        text = texts[word.segment]
        gap = " " if text and text[-1][1].end < word.start else ""
        heat = 0 if word.score is None else max(0, word.score - low) / spread
        effect = (word.effect or 0) / spread
        text.append((gap, word, effect if effect < -AGAINST else heat))
    return texts


def size_name(size: Size) -> str:
    return "why" if size == AUTO else f"top {size}%"


def why_not(result: Result) -> str:
    if result.explained == result.label:
        return ""
    probability = result.probabilities[result.explained]
    return f"; the words are for {named(result, result.explained)} (p = {probability:.2f})"


def notes(result: Result) -> Iterator[tuple[str, str]]:
    if result.p_rationale is not None:
        yield (
            "check",
            (
                f"p({result.explained}) = {result.p_rationale:.2f} from these words alone, "
                f"{result.p_rest:.2f} without them"
            ),
        )
    if result.id:
        yield "id", result.id
    if result.choices:
        yield "choices" if len(result.choices) > 1 else "query", " | ".join(result.choices)
    if result.sentence is not None:
        yield "because", result.sentence
        if result.gold_sentences:
            yield "human", result.gold_sentences[0]
    if (gap := result.completeness_gap) is not None:
        yield "gap", f"{gap:+.3f} logits between the scores' sum and f(x) - f(blank)"
    if result.truncated:
        yield "note", "the text is too long for this run, and its end was not read"


# For a terminal -----------------------------------------------------------------------------------


def as_text(result: Result, colour: bool = False, limit: int | None = None) -> str:
    """The chosen words stand in [brackets]. `limit` cuts a long text short."""
    words = result.words
    gold = f"; gold: {named(result, result.gold_label)}" if result.gold_label else ""
    probability = result.probabilities[result.label]
    heading = f"{named(result, result.label)} (p = {probability:.2f}{gold}){why_not(result)}"

    def line(chosen: list[bool], colour: bool = False) -> str:
        marks = iter(chosen)
        texts = []
        for text in by_text(words[:limit]):
            parts = []
            for inside, group in groupby(text, lambda _: next(marks)):
                run = [
                    (gap, shade(word, heat) if colour else printable(word.text))
                    for gap, word, heat in group
                ]
                shown = "".join(gap + word for gap, word in run).lstrip()
                parts.append(run[0][0] + (f"[{shown}]" if inside else shown))
            texts.append("".join(parts))
        return " | ".join(texts) + (" ..." if words[:limit] != words else "")

    lines = [(size_name(k), line([k in w.selected_at for w in words], colour)) for k in result.ks]
    if not result.ks:
        lines.append(("text", line([False] * len(words))))
    elif any(word.gold for word in words):
        lines.append(("gold", line([word.gold for word in words])))
    if against := [word.text for text in by_text(words[:limit]) for _, word, h in text if h < 0]:
        lines.append(("against", printable(", ".join(against))))
    lines += [(name, printable(note)) for name, note in notes(result)]
    return "\n  ".join([printable(heading), *(f"{name:8} {text}" for name, text in lines)])


def shade(word: Word, heat: float) -> str:
    background = BLUE if heat < 0 else SHADES[round(heat * (len(SHADES) - 1))]
    return f"\x1b[38;5;16;48;5;{background}m{printable(word.text)}\x1b[0m"


# For a browser ------------------------------------------------------------------------------------


def safe(text: str) -> str:
    return escape(printable(text))


def word_html(word: Word, heat: float) -> str:
    kinds = {"top": word.selected, "gold": word.gold, "against": heat < 0}
    classes = [name for name in kinds if kinds[name]]
    colour = (
        f"70,150,255,{0.15 - 0.4 * heat:.2f}" if heat < 0 else f"255,170,0,{0.75 * heat**2:.2f}"
    )
    title = "" if word.score is None else f"{word.score:.3f}"
    if word.selected_at and word.selected_at[0] != AUTO:
        title += f"; {size_name(word.selected_at[0])}"
    return (
        f'<span class="{" ".join(classes)}" title="{title}" '
        f'style="background:rgba({colour})">{safe(word.text)}</span>'
    )


def as_html(result: Result) -> str:
    probability = result.probabilities[result.label]
    heading = f"<b>{safe(named(result, result.label))}</b> p = {probability:.2f}"
    heading += safe(why_not(result))
    if result.gold_label:
        verdict = "✗ wrong" if result.wrong else "✓ right"
        heading += f" <span>{verdict}; gold: {safe(named(result, result.gold_label))}</span>"
    lines = [
        "".join(gap + word_html(word, heat) for gap, word, heat in text)
        for text in by_text(result.words)
    ]
    lines += [f"<small>{name}</small> {safe(note)}" for name, note in notes(result)]
    classes = "refer wrong" if result.wrong else "refer"
    body = "</p><p>".join(lines)
    return f'<article class="{classes}"><header>{heading}</header><p>{body}</p></article>'


def for_notebook(result: Result) -> str:
    """MathJax must not take the user's dollar signs for a formula."""
    return (
        f'<style>{STYLE}</style><div class="tex2jax_ignore mathjax_ignore">{as_html(result)}</div>'
    )


def page(title: str, shown: Sequence[Explanation | Unread], summary: str = "") -> str:
    """A page that loads nothing and runs nothing. `summary` is HTML."""
    results = [result for result in shown if isinstance(result, Result)]
    legend = ""
    if ks := results and results[0].ks:
        chosen = "rationale" if ks[-1] == AUTO else size_name(ks[-1])
        legend = (
            f'Darker is a higher score. <span class="top">Boxed</span> words are the {chosen}. '
        )
    if any(word.effect for result in results for word in result.words):
        legend += '<span class="against">Italic</span> words, in blue, speak against the class. '
    if any(word.gold for result in results for word in result.words):
        legend += '<span class="gold">Underlined</span> words are gold.'
    articles = "\n".join(result.html() for result in shown)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{safe(title)}</title><style>{STYLE}</style>
<div class="refer" style="border-color:transparent"><h1>{safe(title)}</h1>
{summary}<p>{legend}</p></div>
{articles}
</html>
"""


# For a spreadsheet -------------------------------------------------------------------------------


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts with = + - or @, unless a ' comes first."""
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"[+-][\d.]+", text)
    return "'" + text if is_formula else text


def as_csv(shown: Sequence[Explanation | Unread], says_class: bool) -> str:
    """A row for each result. The BOM tells a spreadsheet that it is UTF-8."""
    texts = max((len(result.texts) for result in shown if isinstance(result, Result)), default=1)
    text_columns = ["text", "text_pair"][:texts]
    columns = ["id", *text_columns, "prediction", "probability", "rationale"]
    if says_class:  # the rationale may be for another class than the prediction
        columns.append("explained")
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(columns)
    for result in shown:
        cells = [result.id or ""] + [""] * len(columns)
        if isinstance(result, Result):
            probability = f"{result.probabilities[result.label]:.4f}"
            rationale = " | ".join(result.rationale) if result.ks else result.sentence or ""
            cells[1:] = [*result.texts, result.label, probability, rationale, result.explained]
        writer.writerow(map(as_cell, cells[: len(columns)]))
    return "\ufeff" + file.getvalue().encode(errors="replace").decode()


# All three together -------------------------------------------------------------------------------


class Explanation(Result):
    """A result that shows itself: in print, and in a notebook."""

    text = __repr__ = as_text
    html = as_html
    _repr_html_ = for_notebook


class Unread(NamedTuple):
    """Stands for a file's row that has nothing to explain, so that each row gets a record."""

    id: str
    error: str = "its text is empty"

    def as_dict(self) -> dict:
        return self._asdict()

    def text(self, colour: bool = False) -> str:
        return f"no label: {self.error}\n  id       {printable(self.id)}"

    def html(self) -> str:
        return (
            '<article class="refer"><p><small>id</small> '
            f"{safe(self.id)}: {self.error}</p></article>"
        )
