"""A run's figures as a table, and its predictions in ERASER's results format."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import metrics
from files import printable
from scoring.predictions import Prediction
from settings import Size


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first column on the left, and the others on the right. An empty one is left out."""
    lines = [""] * len(rows)
    for i, column in enumerate(zip(*rows, strict=True)):
        if any(column[1:]):
            cells = list(map(printable, column))
            width = max(7, *map(len, cells))
            cells = [cell.rjust(2 + width) if i else cell.ljust(width) for cell in cells]
            lines = [line + cell for line, cell in zip(lines, cells, strict=True)]
    return "\n".join(map(str.rstrip, lines))


def table_lines(test: dict, ks: Sequence[int]) -> Iterator[tuple[str, ...]]:
    """Each line's heading, then the keys that lead to its figure."""
    yield "rows with a label", "labelled_rows"
    yield "accuracy", "accuracy"
    yield "macro F1", "macro_f1"
    for subset, figures in test.get("by_subset", {}).items():
        yield f"accuracy, {subset}", "by_subset", subset, "accuracy"
        for label in figures["by_label"]:
            yield f"accuracy, {subset}, {label}", "by_subset", subset, "by_label", label
    yield "consistency: an original and all its edits right", "consistency"
    yield "comprehensiveness, AOPC", "comp"
    yield "sufficiency, AOPC (lower is better)", "suff"
    for k in ks:
        yield f"comprehensiveness, k = {k}", "by_k", str(k), "comp"
        yield f"sufficiency, k = {k}", "by_k", str(k), "suff"
    yield "share of the words, k = auto", "auto", "size"
    yield "same label from those alone", "auto", "same_label"
    yield "comprehensiveness, k = auto", "auto", "comp"
    yield "sufficiency, k = auto", "auto", "suff"
    yield "rows with a human highlight, for these figures:", "highlighted_rows"
    for k in ks:
        yield f"token F1, k = {k}", "by_k", str(k), "token_f1"
        yield f"IOU F1, k = {k}", "by_k", str(k), "iou_f1"
    yield "token F1, k = auto", "auto", "token_f1"
    yield "IOU F1, k = auto", "auto", "iou_f1"
    yield "AUPRC", "auprc"
    yield "AUPRC over word pieces, as in the paper", "paper", "auprc"
    yield "F1 over word pieces at score > 0, as in the paper", "paper", "token_f1"
    yield "token F1, as HateXplain's authors count", "hatexplain", "token_f1"
    yield "IOU F1, as they count", "hatexplain", "iou_f1"
    yield "AUPRC, as they count", "hatexplain", "auprc"
    yield "completeness gap, as a share of f(x) - f(blank)", "completeness_gap"
    yield "perplexity of the human explanations", "perplexity"
    yield "BLEU", "bleu"
    yield "BLEU of copying the input's last text", "bleu_copy"
    yield "BLEU of a third person", "bleu_human"
    yield "explanations that only copy that text", "copy_rate"
    yield "label recovered from the explanation alone", "label_recovery"


def table(title: str, name: str, test: dict, ks: Sequence[int]) -> str:
    """The figures of a method or explainer: beside a random ranking's, and when right and wrong."""

    def cell(figures: Any, *keys: str) -> str:
        for key in keys:
            figures = figures.get(key, {})
        if figures == {}:
            return ""
        return f"{figures:,}" if isinstance(figures, int) else f"{figures:.3f}"

    rows = [[f"{title}, {test['rows']:,} test rows", name, "random", "when right", "when wrong"]]
    for heading, *keys in table_lines(test, ks):
        if figure := cell(test, *keys):
            beside = [cell(test, part, *keys) for part in ("random", "right", "wrong")]
            rows.append([heading, figure, *beside])
    return columns(rows)


def eraser_record(prediction: Prediction, number: int, labels: Sequence[str], k: Size) -> dict:
    """A line for ERASER's own scorer. A row from elsewhere is named as ERASER names e-SNLI's."""
    row = prediction.row
    ranking = prediction.ranking
    name, *docids = row.example.ids or (str(number),)
    if not docids:
        docids = [name] if len(row.lengths) == 1 else [f"{name}_premise", f"{name}_hypothesis"]

    read = np.isfinite(ranking.scores)
    last = ranking.scores[read].min(initial=0) - 1  # for the words that the model did not read
    scores = row.by_text(np.where(read, ranking.scores, last), last)
    rationales = []
    for i, mask in enumerate(row.by_text(ranking.selected[k], False)):
        spans = metrics.spans(mask)
        rationale = {
            "docid": docids[i],
            "soft_rationale_predictions": scores[i].tolist(),
            "hard_rationale_predictions": [
                {"start_token": span.start, "end_token": span.stop} for span in spans
            ],
        }
        rationales.append(rationale)

    def named(probabilities: Any) -> dict:
        return dict(zip(labels, probabilities.tolist(), strict=True))

    def cut_at(k: Size) -> dict:
        _, on_r, on_rest = ranking.cut[k]
        return {
            "comprehensiveness_classification_scores": named(on_rest),
            "sufficiency_classification_scores": named(on_r),
        }

    return {
        "annotation_id": name,
        "rationales": rationales,
        "classification": labels[prediction.label],
        "classification_scores": named(prediction.probabilities),
        **cut_at(k),
        "thresholded_scores": [{"threshold": at / 100} | cut_at(at) for at in metrics.AOPC_KS],
    }
