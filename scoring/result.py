"""One prediction, in the user's own words. views.py shows it in a terminal or a browser."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from formats import NO_LABEL, NON_ENTAILMENT
from scoring.predictions import Prediction
from settings import Size


class Word(NamedTuple):
    text: str
    segment: int  # which of the texts
    start: int  # texts[segment][start:end] is the word
    end: int
    score: float | None  # None if the model did not read the word, or if the method ranks no words
    selected: bool  # at the last size: auto, or else the largest k
    selected_at: list[Size]  # each size whose rationale holds it
    gold: bool  # whether people highlighted it
    effect: float | None  # above 0 for the class, below 0 against; None if the ranking cannot say


class Result:
    """A `label`, its `probabilities`, the scored `words`, and from PtE or EtP a `sentence`."""

    def __init__(
        self,
        prediction: Prediction,
        labels: Sequence[str],
        ks: Sequence[Size],
        explained: int | None = None,  # the class that the words are for, if not the predicted one
    ) -> None:
        row = prediction.row
        example = row.example
        ranking = prediction.ranking if prediction.rankings else None
        self.id = example.ids[0] if example.ids else None
        self.texts = example.texts
        self.choices = example.choices
        self.truncated = row.truncated
        self.ks = tuple(ks) if ranking else ()
        self.label = labels[prediction.label]
        self.probabilities = dict(zip(labels, prediction.probabilities.tolist(), strict=True))
        self.sentence = prediction.sentence.text if prediction.sentence else None
        self.completeness_gap = ranking.gap[0] if ranking and ranking.gap else None

        # The check: that class's probability on the rationale alone, and without it.
        number = prediction.label if explained is None else explained
        self.explained = labels[number]
        self.p_rationale = self.p_rest = None
        if ranking:
            _, self.p_rationale, self.p_rest = ranking.cut[ks[-1]][:, number].tolist()

        self.gold_sentences = example.explanations
        self.gold_label = (
            None if example.label == NO_LABEL else (*labels, NON_ENTAILMENT)[example.label]
        )
        self.wrong = self.gold_label not in (self.label, None)
        if example.label == len(labels):  # non-entailment: any label will do but the first
            self.wrong = prediction.label == 0

        self.words: list[Word] = []
        for segment, matches in enumerate(example.words):
            first = sum(row.lengths[:segment])  # a ranking numbers words straight through the texts
            for i, match in enumerate(matches):
                score = effect = None
                at = []
                if ranking and i < row.lengths[segment] and ranking.scores[first + i] > -math.inf:
                    score = float(ranking.scores[first + i])
                    at = [k for k in ks if ranking.selected[k][first + i]]
                    if ranking.effects is not None:
                        effect = float(ranking.effects[first + i])
                gold = bool(example.highlight and example.highlight[segment][i])
                selected = ks[-1] in at
                word = Word(match[0], segment, *match.span(), score, selected, at, gold, effect)
                self.words.append(word)

    @property
    def rationale(self) -> list[str]:
        """The selected phrases, as they were typed."""
        phrases = []
        for (segment, selected), group in groupby(self.words, lambda w: (w.segment, w.selected)):
            words = list(group)
            if selected:
                phrases.append(self.texts[segment][words[0].start : words[-1].end])
        return phrases

    def as_dict(self) -> dict:
        """A record of `explain.py --json`."""
        keys = ["text", "segment", "start", "end", "score", "selected"]
        if any(word.effect is not None for word in self.words):
            keys.append("effect")
        if len(self.ks) > 1:
            keys.append("selected_at")
        record = {
            "id": self.id,
            "label": self.label,
            "probabilities": self.probabilities,
            "explained": self.explained if self.explained != self.label else None,
            "rationale": self.rationale if self.ks else None,
            "p_rationale": self.p_rationale,
            "p_rest": self.p_rest,
            "texts": self.texts,
            "words": [{key: getattr(word, key) for key in keys} for word in self.words],
            "choices": self.choices or None,
            "truncated": self.truncated or None,
            "gold_label": self.gold_label,
            "explanation": self.sentence,
            "completeness_gap": self.completeness_gap,
        }
        return {key: value for key, value in record.items() if value is not None}
