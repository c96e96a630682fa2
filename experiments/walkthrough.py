"""The numbers in docs/method.md: one e-SNLI test row through `REFER.loss` and back.

python experiments/walkthrough.py runs/measure/esnli-short

AIMLE has its noise, but there is no dropout. The same task model then teaches a new extractor,
with no highlights and no effect loss.
"""

import sys
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import clone  # noqa: F401

import data
import runs
from aimle import TopK
from formats import collate
from record import record
from refer import EFFECT_SCALE, REFER
from scoring.report import columns

# Short, and one on which the extractor errs, so that both faithfulness losses can teach it.
TEXTS = ("People walk outside 'The Tempe Bar'.", "People move around outside.")


def follow(run: runs.Run, example: data.Example) -> dict[str, Any]:
    """What the real loss and its backward pass compute, seen by wrapping two of their functions."""
    model = run.model.eval()
    assert isinstance(model, REFER)
    batch = collate(run.encode([example], "the example"))
    aimle = model.aimle.train()
    beta = aimle.beta.clone()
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
    model.zero_grad()
    aimle.beta.copy_(beta)  # the backward pass adapted it

    scores, noisy, words, k, g, gradient = seen
    step = aimle.step(scores, words, g).detach()
    r = model.select(noisy, words, k)
    by_word = {
        "gold": batch.gold.int(),
        "s": scores,
        "s + noise": noisy,
        "r": r,
        "g": g,
        "better": model.select(noisy - step * g, words, k),
        "worse": model.select(noisy + step * g, words, k),
        "dL/ds": gradient,
    }
    passes = {}
    for name, call in zip(("x", "r", "rest"), ce.call_args_list, strict=True):
        logits = call.args[0]
        passes[name] = [*logits.softmax(1)[0].tolist(), model.ce(logits, batch).item()]
    found: dict[str, Any] = {
        "passes": passes,
        "terms": {name: term.item() for name, term in terms.items()},
        "aimle": {"beta": beta.item(), "lambda": step.item(), "norm of g": g.norm().item()},
    }

    marks, effects = model.extractor.rate(batch)
    if effects is not None:
        by_word |= {"marks": marks, "effect": effects[:, example.label]}
        found["said of r"] = (EFFECT_SCALE * (effects[0] * (2 * r - 1)).mean(1)).tolist()
    named = {name: values[0].tolist() for name, values in by_word.items()}
    return found | {"words": {"word": " ".join(example.texts).split()} | named}


def unguided(run: runs.Run) -> runs.Run:
    """Its task model and AIMLE's tuned step, with a new extractor that only AIMLE will teach."""
    new = runs.new(replace(run.model.settings, plausibility=0.0, effect=0.0), run.labels)
    for name in ("task", "aimle"):
        new.model.get_submodule(name).load_state_dict(run.model.get_submodule(name).state_dict())
    return new


def show(title: str, found: dict[str, Any], labels: tuple[str, ...]) -> None:
    def table(headings: list[str], rows: Any) -> str:
        return columns([headings, *([name, *(f"{x:.3g}" for x in row)] for name, row in rows)])

    (_, words), *by_word = found["words"].items()
    print(table([title, *words], by_word), end="\n\n")
    print(table(["input", *labels, "CE"], found["passes"].items()), end="\n\n")
    print({name: found[name] for name in found if name not in ("words", "passes")}, end="\n\n")


def main() -> None:
    run = runs.load(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__), "cpu", "float32")
    example = next(e for e in data.load_test("esnli-small", run.labels) if e.texts == TEXTS)
    found = {"trained": follow(run, example), "unguided": follow(unguided(run), example)}
    for title, each in found.items():
        show(title, each, run.labels)
    record("walkthrough", "cpu", found)


if __name__ == "__main__":
    main()
