"""One prediction in the user's own words, and how it looks as text, as JSON and as HTML."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from files import printable
from formats import NO_LABEL, NON_ENTAILMENT
from scoring import Prediction

SHADES = (231, 230, 229, 228, 227, 220, 214)  # of a terminal's 256 colours: white to orange


class Word(NamedTuple):
    text: str
    segment: int  # which of the texts
    start: int  # texts[segment][start:end] is the word
    end: int
    score: float | None  # None if the word was truncated away, or if the method ranks no words
    selected: bool  # at the largest k
    selected_at: list[int]  # each k whose top k% hold it
    gold: bool  # whether people highlighted it


class Explanation:
    """A label, its `probabilities`, the scored `words`, and from PtE or EtP a `sentence`."""

    def __init__(self, prediction: Prediction, labels: Sequence[str], ks: Sequence[int]) -> None:
        row, example, best = prediction.row, prediction.row.example, int(prediction.probabilities.argmax())
        ranking = next(iter(prediction.rankings.values()), None)
        self.texts, self.choices, self.truncated = example.texts, example.choices, row.truncated
        self.ks = tuple(ks) if ranking else ()
        self.label, self.probabilities = labels[best], dict(zip(labels, prediction.probabilities.tolist(), strict=True))
        self.gold_label = (*labels, NON_ENTAILMENT)[example.label] if example.label >= 0 else None
        self.wrong = best == 0 if example.label == len(labels) else example.label not in (best, NO_LABEL)
        self.sentence = prediction.sentence.text if prediction.sentence else None
        self.gold_sentences = example.explanations
        self.completeness_gap = ranking.gap[0] if ranking and ranking.gap else None  # of integrated gradients
        self.words: list[Word] = []
        for segment, text in enumerate(example.texts):
            for i, match in enumerate(re.finditer(r"\S+", text)):  # the same words as str.split()
                w, score, at = sum(row.lengths[:segment]) + i, None, list[int]()
                if ranking and i < row.lengths[segment]:
                    score, at = float(ranking.scores[w]), [k for k in ks if ranking.selected[k][w]]
                gold = bool(example.highlight and example.highlight[segment][i])
                self.words.append(Word(match[0], segment, *match.span(), score, bool(at), at, gold))

    def as_dict(self) -> dict[str, Any]:
        """A record of `explain.py --json`."""
        keys = ["text", "segment", "start", "end", "score", "selected"] + (["selected_at"] if len(self.ks) > 1 else [])
        words = [{key: getattr(word, key) for key in keys} for word in self.words]
        record = dict(label=self.label, probabilities=self.probabilities, texts=self.texts, words=words)
        optional = dict(choices=self.choices or None, truncated=self.truncated or None, gold_label=self.gold_label)
        others = dict(explanation=self.sentence, completeness_gap=self.completeness_gap)
        return {key: value for key, value in {**record, **optional, **others}.items() if value is not None}

    def named(self, label: str) -> str:
        """A label, and in multiple choice the answer that it stands for."""
        return f"{label}: {self.choices[list(self.probabilities).index(label)]}" if len(self.choices) > 1 else label

    def heats(self) -> list[float]:
        """Each word's score from 0 to 1, within this example: scores are not comparable between examples."""
        scores = [word.score for word in self.words if word.score is not None] or [0.0]
        low, spread = min(scores), max(scores) - min(scores) or 1
        return [0 if word.score is None else (word.score - low) / spread for word in self.words]

    def notes(self) -> Iterator[tuple[str, str]]:
        if self.choices:
            yield "choices" if len(self.choices) > 1 else "query", " | ".join(self.choices)
        if self.sentence is not None:
            yield "because", self.sentence
            yield from (("human", sentence) for sentence in self.gold_sentences[:1])
        if self.completeness_gap is not None:
            yield "gap", f"{self.completeness_gap:+.3f} logits between the scores' sum and f(x) - f(blank)"
        if self.truncated:
            yield "note", "the text is too long for this run, and its end was not read"

    def text(self, colour: bool = False, limit: int | None = None) -> str:
        """For a terminal: the chosen words stand in [brackets]. `limit` cuts a long text short."""
        gold = f"; gold: {self.named(self.gold_label)}" if self.gold_label else ""
        heading = f"{self.named(self.label)} (p = {self.probabilities[self.label]:.2f}{gold})"
        lines = [(f"top {k}%", self.marked([k in w.selected_at for w in self.words], colour, limit)) for k in self.ks]
        if self.ks and any(word.gold for word in self.words):
            lines.append(("gold", self.marked([word.gold for word in self.words], False, limit)))
        lines = lines or [("text", self.marked([False] * len(self.words), False, limit))]
        lines += [(name, printable(note)) for name, note in self.notes()]
        return "\n".join([printable(heading), *(f"  {name:8} {line}" for name, line in lines)])

    __repr__ = text

    def marked(self, mask: Sequence[bool], colour: bool, limit: int | None) -> str:
        shown = [printable(word.text) for word in self.words]
        if colour:
            shades = [SHADES[round(heat * (len(SHADES) - 1))] for heat in self.heats()]
            shown = [f"\x1b[38;5;16;48;5;{shade}m{word}\x1b[0m" for word, shade in zip(shown, shades, strict=True)]
        for (_, chosen), run in groupby(range(len(shown)), lambda i: (self.words[i].segment, mask[i])):
            if chosen:
                span = list(run)
                shown[span[0]] = "[" + shown[span[0]]
                shown[span[-1]] += "]"
        for i, (before, word) in enumerate(pairwise(self.words), 1):
            shown[i] = "| " * (before.segment != word.segment) + shown[i]
        return " ".join(shown[:limit]) + " ..." * (len(shown) > len(shown[:limit]))

    def html(self) -> str:
        heats, wrong = self.heats(), self.wrong
        heading = f"<b>{safe(self.named(self.label))}</b> p = {self.probabilities[self.label]:.2f}"
        if self.gold_label:
            heading += f" <span>{'✗ wrong' if wrong else '✓ right'}; gold: {safe(self.named(self.gold_label))}</span>"
        parts = [f"<header>{heading}</header>"]
        for _, group in groupby(zip(self.words, heats, strict=True), lambda pair: pair[0].segment):
            parts.append("<p>" + " ".join(word_html(word, heat) for word, heat in group) + "</p>")
        parts += [f"<p><small>{name}</small> {safe(note)}</p>" for name, note in self.notes()]
        return f'<article class="refer{" wrong" * wrong}">{"".join(parts)}</article>'

    def _repr_html_(self) -> str:
        """What a notebook shows. MathJax must not take the user's dollar signs for a formula."""
        return f'<style>{STYLE}</style><div class="tex2jax_ignore mathjax_ignore">{self.html()}</div>'


STYLE = """
.refer { font: 16px/2.1 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 56em; margin: 1em auto;
  padding: .3em 1em; border-left: 5px solid #cfd6dd; overflow-wrap: anywhere }
.refer.wrong { border-color: #c62828 }
.refer.wrong header span { color: #c62828; font-weight: 600 }
.refer p, .refer h1 { margin: 0 }
.refer h1 { font-size: 1.3em }
.refer header, .refer small { color: #59636e }
.refer header b { color: #1b1b1b; margin-right: .5em }
.refer header span { float: right }
.refer p span { padding: 1px 2px; border-radius: 3px }
.refer .top { font-weight: 700; outline: 1px solid #a86500 }
.refer .gold { text-decoration: underline 3px #1565c0; text-underline-offset: 8px; text-decoration-skip-ink: none }
"""


def safe(text: str) -> str:
    return escape(printable(text))


def word_html(word: Word, heat: float) -> str:
    classes, shade = "top" * word.selected + " gold" * word.gold, f"background:rgba(255,170,0,{0.75 * heat**2:.2f})"
    title = "" if word.score is None else f"{word.score:.3f}" + "".join(f"; top {k}%" for k in word.selected_at[:1])
    return f'<span class="{classes}" title="{title}" style="{shade}">{safe(word.text)}</span>'


def page(title: str, explanations: Sequence[Explanation]) -> str:
    """A page that loads nothing and runs nothing."""
    boxed = 'Darker is a higher score. <span class="top">Boxed</span> words are the top {}%. '
    legend = "".join(boxed.format(k) for k in explanations[0].ks[-1:])
    if any(word.gold for e in explanations for word in e.words):
        legend += '<span class="gold">Underlined</span> words are gold.'
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{safe(title)}</title><style>{STYLE}</style>
<div class="refer" style="border-color:transparent"><h1>{safe(title)}</h1><p>{legend}</p></div>
{chr(10).join(e.html() for e in explanations)}
</html>
"""
