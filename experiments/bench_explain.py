"""`bench.py explain`: words explained a second, beside captum's integrated gradients on
transformers.

All have the same weights, dtype, steps and baseline. Captum runs one example at a time, as its
tutorials do, and in length-sorted batches at two sizes, of which the faster counts. Ours is
`scoring.predict`.
"""

from functools import partial
from typing import Any

import torch
from captum.attr import LayerIntegratedGradients  # type: ignore[import-untyped]
from torch import Tensor
from transformers import AutoModel

import data
import runs
from formats import collate
from hardware import autocast
from scoring import pick_explainers, predict
from settings import AUTO, Settings
from timing import race

ROWS, STEPS = 16, 50


def bench(settings: Settings) -> dict[str, Any]:
    run = runs.new(settings, data.NLI_LABELS)
    theirs, test = (
        AutoModel.from_pretrained(settings.encoder).to(settings.device).eval(),
        data.load_dataset("esnli-small").test,
    )
    rows, many = (
        sorted(run.encode(data.sample(test, n, 0), "test"), key=lambda row: row.size)
        for n in (ROWS, 1000)
    )

    def logits(ids: Tensor, types: Tensor, mask: Tensor) -> Tensor:
        types = types.clamp(max=theirs.config.type_vocab_size - 1)
        return run.model.task.head(
            theirs(ids, token_type_ids=types, attention_mask=mask).last_hidden_state[:, 0]
        )

    def captum(size: int, internal: int | None) -> None:
        method = LayerIntegratedGradients(logits, theirs.embeddings.word_embeddings)
        for start in range(0, len(rows), size):
            batch = collate(rows[start : start + size], settings.device)
            blank, others = (
                batch.ids.where(batch.word_index < 0, theirs.config.pad_token_id),
                (batch.types, batch.mask),
            )
            with autocast(settings.device, settings.dtype):
                with torch.no_grad():
                    target = logits(batch.ids, *others).argmax(1)
                method.attribute(
                    batch.ids, blank, target, others, STEPS, internal_batch_size=internal
                )

    own = pick_explainers(run.model)
    jobs: dict[str, Any] = {
        "captum, one at a time": (partial(captum, 1, None), rows),
        "captum, 2 examples by 100": (partial(captum, 2, 100), rows),
        "captum, 4 examples by 200": (partial(captum, 4, 200), rows),
        "our integrated gradients": (
            partial(predict, run.model, rows, pick_explainers(run.model, "ig", STEPS)),
            rows,
        ),
        "REFER's extractor": (partial(predict, run.model, many, own), many),
        # explain.py's default. Untrained, the search starts from one word, which is its slowest.
        "the same, sized and checked": (partial(predict, run.model, many, own, [AUTO]), many),
    }
    seconds = race({name: job for name, (job, _) in jobs.items()}, settings)
    speed = {
        name: sum(len(row.gold) for row in explained) / seconds[name]
        for name, (_, explained) in jobs.items()
    }
    print(f"explaining e-SNLI test rows: {settings.encoder}, {STEPS} steps")
    for name, value in speed.items():
        print(f"  {name:28} {value:9.1f} words/s")
    return {"encoder": settings.encoder, "steps": STEPS, "words_per_second": speed}
