"""REFER: a classifier, and an extractor that marks the words behind its predictions, trained together.

    x --> extractor --> scores s --> top k% --> rationale r --> task model, on x, on r, and on x \\ r
                           |                                        |
             plausible: does s agree with people?     faithful: is r enough, and is it needed?

x \\ r is the input without the rationale's words. The task model's loss on r and on x \\ r reaches the extractor
through a gate on each word (model.py), then AIMLE's gradient for top-k (aimle.py). docs/method.md follows an example.

Ghasemi Madani and Minervini, "REFER: An End-to-end Rationale Extraction Framework for Explanation
Regularization", 2023. Equation numbers are those of the first author's thesis.

Shapes: B examples, T tokens (word pieces and special tokens), W words, D width, C classes,
S sequences (B, or in multiple choice B * C).
"""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aimle import ESTIMATORS
from batches import Batch, Schema
from method import Method, mean
from model import Encoder
from settings import Settings

SUFF_MARGIN = 0.1  # sufficiency, "r is enough": the loss on r should be this much lower than on x
COMP_MARGIN = 1.0  # comprehensiveness, "r is needed": the loss on x \ r should be this much higher than on x


class REFER(Method):
    rest_trains_task = False  # whether the loss on x \ r updates the task model's weights: see `task_on_rest`

    def __init__(self, encoder: Encoder, schema: Schema, settings: Settings) -> None:
        super().__init__(encoder, schema, settings)
        self.task = TaskModel(encoder, schema)
        self.extractor = Extractor(copy.deepcopy(encoder))
        self.aimle = ESTIMATORS[settings.estimator](noise=settings.noise, target=settings.target)

    def scores(self, batch: Batch) -> Tensor:
        return self.extractor(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        faithfulness, plausibility, ks = self.settings.faithfulness, self.settings.plausibility, self.settings.k
        on_whole = self.ce(self.task(batch), batch)  # (B,): the cross-entropy against the gold label
        task = mean(on_whole, batch)  # eq. 5.1
        scores = self.extractor(batch)  # (B, W)
        suff = comp = plaus = torch.zeros_like(task)
        if faithfulness:
            for k in ks:
                r = self.aimle(scores, batch.words, k)  # (B, W): 1 on the top k% of the words, else 0
                # Only kept words get a gradient: r's words from the first pass, and the others from the second.
                on_r = self.ce(self.task(batch, r), batch)
                on_rest = self.ce(self.task_on_rest(batch, 1 - r), batch)
                suff = suff + mean(F.relu(on_r - on_whole + SUFF_MARGIN), batch) / len(ks)  # eq. 5.2, 5.3
                comp = comp + mean(F.relu(on_whole - on_rest + COMP_MARGIN), batch) / len(ks)  # eq. 5.4, 5.5
        if plausibility:
            plaus = plausibility_loss(scores, batch, self.settings.balance)  # eq. 5.6
        loss = task + faithfulness * (suff + comp) + plausibility * plaus
        return {"loss": loss, "task": task, "suff": suff, "comp": comp, "plaus": plaus}

    def task_on_rest(self, batch: Batch, keep: Tensor) -> Tensor:
        """The task model's logits, with a gradient for `keep` but none for its weights, unless `rest_trains_task`.

        Here we depart from the paper. Comprehensiveness pays for a wrong answer on x \\ r. Trained on
        that, the task model can learn to spot a cut input and fail on purpose, whichever words are gone.
        """
        weights = {name: w if self.rest_trains_task else w.detach() for name, w in self.task.named_parameters()}
        return torch.func.functional_call(self.task, weights, (batch, keep))


def plausibility_loss(scores: Tensor, batch: Batch, balance: float) -> Tensor:
    """Binary cross-entropy against the human highlight. Eq. 5.6 omits the other words, and so selects them all."""
    rated = batch.words & batch.gold.any(1, keepdim=True)  # (B, W): the words of the rows that people highlighted
    others = batch.rated_words - batch.gold_words
    weight = (max(1, others) / max(1, batch.gold_words)) ** balance  # at balance 1, both kinds of word weigh the same
    bce = torch.where(batch.gold, -weight * F.logsigmoid(scores), -F.logsigmoid(-scores))
    return (bce * rated).sum() / max(1, batch.rated_words)


class Extractor(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.head = encoder, Head(encoder.config.width, 1)

    def forward(self, batch: Batch) -> Tensor:
        """A score for each word, (B, W): the mean of its pieces'. People highlight words, not pieces."""
        hidden = self.encoder(batch.ids, batch.types, batch.mask)  # (S, T, D)
        return batch.to_words(self.head(hidden).squeeze(-1))


class TaskModel(nn.Module):
    def __init__(self, encoder: Encoder, schema: Schema) -> None:
        super().__init__()
        outputs = 1 if schema.shape.choices > 1 else len(schema.labels)  # each choice is rated on its own
        self.encoder, self.head = encoder, Head(encoder.config.width, outputs)

    def forward(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        """Logits (B, C) for the whole input, or for only the words where `keep`, (B, W), is 1."""
        batch = batch if keep is None else delete(batch, keep)
        hidden = self.encoder(batch.ids, batch.types, batch.mask, batch.gate, first_only=True)  # (S, 1, D)
        return self.head(hidden).view(len(batch.rows), -1)

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors of `ids`, and the padding token's. baselines.py passes vectors as ids, for their gradient."""
        pad = 1 if self.encoder.config.family == "roberta" else 0
        return self.encoder.tokens(ids), self.encoder.tokens.weight[pad]


def delete(batch: Batch, keep: Tensor) -> Batch:
    """Drop the words where `keep` is 0 and close up the rest, as if they had never been typed.

    Masking would cost as much as the whole input, and leave gaps in the positions for the model to
    read. The gate is `keep` itself at the tokens that stay: all 1, but a path for the gradient.
    """
    gate = batch.to_tokens(keep, fill=1)  # (S, T); special tokens and choices always stay
    kept = batch.mask & (gate > 0)
    width = int(kept.sum(1).max()) if kept.is_cpu else None  # asking a GPU would mean waiting for it
    order = (~kept).argsort(dim=1, stable=True)[:, :width]  # (S, T'): kept tokens first
    ids, types, word, mask, gate = (x.gather(1, order) for x in (batch.ids, batch.types, batch.word, kept, gate))
    return replace(batch, ids=ids, types=types, word=word.where(mask, -1), mask=mask, gate=gate)


class Head(nn.Linear):
    """A linear layer that stays out of bfloat16, whose three digits would tie many scores."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))
