"""The numbers in docs/method.md: one e-SNLI test row through `REFER.loss` and back, with AIMLE's
noise but no dropout.

python experiments/walkthrough.py runs/measure/esnli-small
"""

import sys
from typing import Any
from unittest import mock

import torch

import clone  # noqa: F401

import data
import runs
from aimle import TopK, top_k_percent
from formats import collate
from record import record
from refer import REFER
from scoring.report import columns

# Short, and one on which the extractor errs, so that both faithfulness losses have something to
# teach it.
TEXTS = ("Asian people about to perform animal balloons.", "people make balloons")


def follow(run: runs.Run, example: data.Example) -> dict[str, Any]:
    """What the real loss and its backward pass compute on the way, seen by wrapping two of their
    functions.
    """
    model, batch = run.model, collate(run.encode([example], "the example"))
    assert isinstance(model, REFER)
    aimle, beta = model.aimle.train(), model.aimle.beta.clone()
    seen: list[Any] = []

    def backward(ctx: Any, g: torch.Tensor, real: Any = TopK.backward) -> Any:
        gradients = real(ctx, g)
        seen.extend([*ctx.saved_tensors, ctx.percent, g, gradients[0]])
        return gradients

    torch.manual_seed(0)
    with (
        mock.patch.object(model, "ce", wraps=model.ce) as ce,
        mock.patch.object(TopK, "backward", backward),
    ):
        terms = model.loss(batch)
        terms["loss"].backward()
    scores, noisy, words, k, g, gradient = seen
    aimle.beta.copy_(beta)  # the backward pass adapted it
    step = aimle.step(scores, words, g).detach()
    r, better, worse = (
        top_k_percent(noisy + sign * step * g, words, k).int() for sign in (0, -1, 1)
    )
    by_word = {
        "gold": batch.gold.int(),
        "s": scores,
        "s + noise": noisy,
        "r": r,
        "g": g,
        "better": better,
    }
    by_word |= {"worse": worse, "dL/ds": gradient}
    logits = dict(
        zip(("x", "r", "rest"), (call.args[0] for call in ce.call_args_list), strict=True)
    )
    return {
        "words": {"word": " ".join(example.texts).split()}
        | {name: x[0].tolist() for name, x in by_word.items()},
        "passes": {
            name: [*x.softmax(1)[0].tolist(), model.ce(x, batch).item()]
            for name, x in logits.items()
        },
        "terms": {name: term.item() for name, term in terms.items()},
        "aimle": {"beta": beta.item(), "lambda": step.item(), "norm of g": g.norm().item()},
    }


def main() -> None:
    run = runs.load(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__), "cpu", "float32")
    found = follow(
        run, next(e for e in data.load_test("esnli-small", run.labels) if e.texts == TEXTS)
    )
    (heading, words), *by_word = found["words"].items()
    for headings, rows in (
        ([heading, *words], by_word),
        (["input", *run.labels, "CE"], found["passes"].items()),
    ):
        print(
            columns([headings, *([name, *(f"{x:.3g}" for x in row)] for name, row in rows)]),
            end="\n\n",
        )
    print(found["terms"], found["aimle"], sep="\n")
    record("walkthrough", "cpu", found)


if __name__ == "__main__":
    main()
