"""A run's figures as a table, and its predictions in ERASER's results format."""

from collections.abc import Sequence
from typing import Any

import metrics
from files import printable
from scoring import Prediction


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first column on the left, the others on the right; those with nothing under their heading are left out."""
    first, *others = ([*map(printable, column)] for column in zip(*rows, strict=True) if any(column[1:]))
    padded = [[cell.ljust(max(map(len, first))) for cell in first]]
    padded += [[cell.rjust(2 + max(7, *map(len, column))) for cell in column] for column in others]
    return "\n".join("".join(cells).rstrip() for cells in zip(*padded, strict=True))


def table(title: str, name: str, test: dict[str, Any], ks: Sequence[int]) -> str:
    """The test figures of the method or explainer `name`: beside a random ranking's, and on right and wrong answers."""
    lines: list[tuple[str, ...]] = [  # a heading, then the keys that lead to its figure
        ("accuracy", "accuracy"),
        ("macro F1", "macro_f1"),
        *(
            (f"accuracy, {subset}{f', {keys[-1]}' * (len(keys) > 1)}", "by_subset", subset, *keys)
            for subset, figures in test.get("by_subset", {}).items()
            for keys in (["accuracy"], *(["by_label", label] for label in figures["by_label"]))
        ),
        ("consistency: an original and all its edits right", "consistency"),
        ("comprehensiveness, AOPC", "comp"),
        *((f"comprehensiveness, k = {k}", "by_k", str(k), "comp") for k in ks),
        ("sufficiency, AOPC (lower is better)", "suff"),
        *((f"sufficiency, k = {k}", "by_k", str(k), "suff") for k in ks),
        *((f"token F1, k = {k}", "by_k", str(k), "token_f1") for k in ks),
        *((f"IOU F1, k = {k}", "by_k", str(k), "iou_f1") for k in ks),
        ("AUPRC", "auprc"),
        ("token F1, the paper's convention", "paper", "token_f1"),
        ("AUPRC, the paper's convention", "paper", "auprc"),
        ("completeness gap, as a share of f(x) - f(blank)", "completeness_gap"),
        ("perplexity of the human explanations", "perplexity"),
        ("BLEU", "bleu"),
        ("BLEU of copying the input's last text", "bleu_copy"),
        ("BLEU of a third person", "bleu_human"),
        ("explanations that only copy that text", "copy_rate"),
        ("label recovered from the explanation alone", "label_recovery"),
    ]

    def cell(figures: Any, keys: Sequence[str]) -> str:
        for key in keys:
            figures = figures.get(key, {})
        return "" if figures == {} else f"{figures:.3f}"

    parts = [test, *(test.get(part, {}) for part in ("random", "right", "wrong"))]
    rows = [[f"{title}, {test['rows']:,} test rows", name, "random", "when right", "when wrong"]]
    return columns(rows + [[text, *(cell(part, keys) for part in parts)] for text, *keys in lines if cell(test, keys)])


def eraser_record(prediction: Prediction, number: int, labels: Sequence[str], k: int) -> dict[str, Any]:
    """A line for ERASER's own scorer. Rows from elsewhere are named by their id or number, as ERASER names e-SNLI's."""
    row, ranking = prediction.row, next(iter(prediction.rankings.values()))
    name, *docids = row.example.ids or (str(number),)
    docids = docids or ([name] if len(row.lengths) == 1 else [f"{name}_premise", f"{name}_hypothesis"])
    rationales = []
    for i, (docid, text) in enumerate(zip(docids, row.example.texts, strict=True)):
        scores, mask = row.by_text(ranking.scores)[i].tolist(), row.by_text(ranking.selected[k])[i]
        scores += [float(ranking.scores.min()) - 1] * (len(text.split()) - len(scores))  # words that were truncated
        spans = [{"start_token": span.start, "end_token": span.stop} for span in metrics.spans(mask)]
        rationales.append({"docid": docid, "soft_rationale_predictions": scores, "hard_rationale_predictions": spans})

    def named(probabilities: Any) -> dict[str, float]:
        return dict(zip(labels, probabilities.tolist(), strict=True))

    def cut_at(k: int) -> dict[str, Any]:
        _, rationale, rest = map(named, ranking.cut[k])
        return {"comprehensiveness_classification_scores": rest, "sufficiency_classification_scores": rationale}

    return {
        "annotation_id": name,
        "rationales": rationales,
        "classification": labels[int(prediction.probabilities.argmax())],
        "classification_scores": named(prediction.probabilities),
        **cut_at(k),
        "thresholded_scores": [{"threshold": at / 100} | cut_at(at) for at in metrics.AOPC_KS],
    }
