"""`bench.py generate`: greedy explanations for e-SNLI's test set, beside transformers' `generate`.

Both have the weights of `measure.py esnli-small-etp`, and the same length-sorted batches, encoder
pass included. Ours runs under one autocast for the whole set, as in `scoring.predict`; transformers
has its weights cast, which is faster for it.
"""

import re
from functools import partial
from typing import Any

import torch
from transformers import T5ForConditionalGeneration

import data
import runs
import t5
from formats import Batch, collate
from hardware import autocast
from pretrained import networks
from pte import LONGEST, EtP
from settings import Settings
from timing import seconds

RUN = "runs/measure/esnli-small-etp"
BATCH = 64


def as_transformers(network: t5.T5, name: str) -> Any:
    """The checkpoint `name`, with our network's weights in place of its own."""
    theirs: Any = T5ForConditionalGeneration.from_pretrained(name)
    ours = network.state_dict()
    for key, tensor in network.state_dict().items():
        for joined, parts in networks.JOINED.items():
            if f".{joined}." in key:
                ours |= {
                    key.replace(f".{joined}.", f".{p}."): x
                    for p, x in zip(parts, tensor.chunk(2), strict=True)
                }
    for key, parameter in theirs.named_parameters():
        for pattern, replacement in networks.T5_NAMES:
            key = re.sub(pattern, replacement, key)
        parameter.data.copy_(ours[key])
    return theirs


@torch.no_grad()
def bench(settings: Settings) -> dict[str, Any]:
    run = runs.load(RUN, settings.device, settings.dtype)
    assert isinstance(run.model, EtP)
    network = run.model.writer.t5
    rows = run.encode(data.load_dataset("esnli-small").test, "test")
    theirs = as_transformers(network, run.model.settings.encoder).to(
        settings.device, getattr(torch, settings.dtype)
    )
    rows.sort(key=lambda row: row.size)
    batches = [collate(rows[i : i + BATCH], settings.device) for i in range(0, len(rows), BATCH)]
    prefix = run.model.prefix(rows[0].example, 0)
    outputs: dict[str, list[list[int]]] = {"transformers": [], "ours": []}

    def transformers(batch: Batch) -> None:
        start = torch.tensor([[t5.START, *prefix]] * len(batch.rows), device=settings.device)
        with torch.autocast(batch.ids.device.type, enabled=False):
            ids = theirs.generate(
                batch.ids,
                attention_mask=batch.mask,
                decoder_input_ids=start,
                max_new_tokens=LONGEST,
            )
        outputs["transformers"] += [
            row[: (row + [t5.END]).index(t5.END)] for row in ids[:, start.shape[1] :].tolist()
        ]

    def ours(batch: Batch) -> None:
        outputs["ours"] += network.generate(
            network.encode(batch.ids, batch.mask), [prefix] * len(batch.rows), LONGEST
        )

    time = {"transformers": 0.0, "ours": 0.0}
    with autocast(settings.device, settings.dtype):
        for batch in batches:  # they take turns, so that a busy moment hits both
            for job in (transformers, ours):
                time[job.__name__] += seconds(partial(job, batch), settings)
    same = sum(a == b for a, b in zip(*outputs.values(), strict=True)) / len(rows)
    print(
        f"generating for {len(rows):,} rows at batch {BATCH}: "
        f"transformers {time['transformers']:.0f} s,",
        end=" ",
    )
    print(
        f"ours {time['ours']:.0f} s ({time['transformers'] / time['ours']:.1f}x); "
        f"{same:.1%} of the outputs are equal"
    )
    return {"rows": len(rows), "batch": BATCH, "seconds": time, "equal_outputs": same}
