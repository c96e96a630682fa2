"""`bench.py step`: a REFER training step beside two baselines on transformers, with the same
weights.

authors: the recipe of the paper's code. Float32, no dropout, every row padded to 125 tokens; the
    extractor and three masked task passes with gradients, then the same four without, for the
    metrics that it computes at every step.
tuned: the four passes with gradients only, on our length-sorted batches, with fused attention and
    optimiser, in our dtype and with our dropout.

Neither baseline pays for a gradient through top-k. Nor has either the effect loss, so "ours" is
`Trainer.step` with --effect 0, and "default" is that step as users run it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

import data
import runs
from aimle import top_k_percent
from formats import Batch, Row, by_length, collate, encode
from hardware import autocast
from refer import COMP_MARGIN, SUFF_MARGIN, plausibility_loss
from settings import FP32, Settings
from timing import matrix_floor, operations, race
from train import Trainer

PADDED = 125
BATCHES = 20
ESNLI_ROWS = 549_367


class Masked(nn.Module):
    """REFER as it is usually written: transformers' encoders, with words hidden by the attention
    mask.
    """

    def __init__(self, settings: Settings, authors: bool) -> None:
        super().__init__()
        self.settings = replace(settings, dtype=FP32, dropout=0.0) if authors else settings
        self.authors = authors
        p = self.settings.dropout
        self.task, self.extractor = (
            AutoModel.from_pretrained(
                settings.encoder, hidden_dropout_prob=p, attention_probs_dropout_prob=p
            )
            for _ in range(2)
        )
        self.classify, self.rate = (nn.Linear(self.task.config.hidden_size, n) for n in (3, 1))
        self.to(settings.device).train()
        self.optimizer = torch.optim.AdamW(
            self.parameters(), 2e-5, (0.9, 0.98), weight_decay=0, fused=not authors
        )

    def loss(self, batch: Batch) -> Tensor:
        def run(encoder: nn.Module, mask: Tensor) -> Tensor:
            types = batch.types.clamp(max=self.task.config.type_vocab_size - 1)
            return encoder(
                input_ids=batch.ids, attention_mask=mask, token_type_ids=types
            ).last_hidden_state

        def ce(keep: Tensor) -> Tensor:
            hidden = run(self.task, batch.mask & batch.to_tokens(keep, 1).bool())
            return F.cross_entropy(self.classify(hidden[:, 0]), batch.labels, reduction="none")

        scores = batch.to_words(self.rate(run(self.extractor, batch.mask)).squeeze(-1).float())
        r = top_k_percent(scores, batch.words, 50)
        whole = ce(torch.ones_like(r))
        faithfulness = F.relu(ce(r) - whole + SUFF_MARGIN) + F.relu(whole - ce(1 - r) + COMP_MARGIN)
        return (whole + faithfulness).mean() + plausibility_loss(scores, batch, 1.0)

    def step(self, rows: list[Row]) -> float:
        batch = collate(rows, self.settings.device)
        if self.authors:
            pad = partial(F.pad, pad=(0, PADDED - batch.ids.shape[1]))
            word = pad(batch.word_index, value=-1)
            batch = replace(
                batch,
                ids=pad(batch.ids),
                types=pad(batch.types),
                word_index=word,
                mask=pad(batch.mask),
            )
        with autocast(self.settings.device, self.settings.dtype):
            loss = self.loss(batch)
        if self.authors:
            with torch.no_grad():
                self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def run_through(step: Callable[[list[Row]], object], batches: list[list[Row]]) -> None:
    for batch in batches:
        step(batch)


def bench(settings: Settings) -> dict[str, Any]:
    dataset = data.load_dataset("esnli-small")
    run = runs.new(replace(settings, effect=0.0), dataset.labels)
    default = runs.new(settings, dataset.labels).model

    # An epoch's batches at evenly spaced lengths, so that they cost what the epoch does on average.
    rows = [encode(example, run.tokenizer, PADDED) for example in dataset.test]
    epoch = by_length(rows, settings.batch_size, np.random.default_rng(0))
    epoch.sort(key=lambda batch: max(row.tokens.size for row in batch))
    batches = [epoch[int((i + 0.5) * len(epoch) / BATCHES)] for i in range(BATCHES)]

    ours = partial(Trainer(run.model.train()).step, lr=2e-5)
    contenders: dict[str, tuple[Callable[[list[Row]], object], list[list[Row]]]] = {
        # Padded, every batch costs the same.
        "authors": (Masked(settings, authors=True).step, batches[9:11]),
        "tuned": (Masked(settings, authors=False).step, batches),
        "ours": (ours, batches),
        "default": (partial(Trainer(default.train()).step, lr=2e-5), batches),
    }
    seconds = race({name: partial(run_through, *job) for name, job in contenders.items()}, settings)
    speed = {name: sum(map(len, job[1])) / seconds[name] for name, job in contenders.items()}
    # A compiled graph hides its operations from both counters.
    with torch.compiler.set_stance("force_eager"):
        limit = sum(map(len, batches)) / matrix_floor(partial(run_through, ours, batches), settings)
        counts = {
            name: operations(partial(step, batches[10])) for name, (step, _) in contenders.items()
        }

    print(f"a training step: {settings.encoder}, batch {settings.batch_size}")
    for name, value in speed.items():
        print(
            f"  {name:8} {value:7.1f} examples/s   ours is {speed['ours'] / value:4.1f}x "
            f"  {counts[name]} operations"
        )
    print(f"  our matrix products alone, at this device's peak, would allow {limit:.0f} examples/s")
    minutes = ESNLI_ROWS / speed["default"] / 60
    print(
        f"  so we run at {speed['ours'] / limit:.0%} of the peak, and an "
        f"e-SNLI epoch of the default takes {minutes:.1f} minutes"
    )
    return {
        "encoder": settings.encoder,
        "examples_per_second": speed,
        "matrix_limit": limit,
        "operations": counts,
    }
