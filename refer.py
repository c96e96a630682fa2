"""REFER: a classifier, and an extractor that marks the words behind its predictions, trained together.

    x --> extractor --> scores s --> top k% --> rationale r --> task model, on x, on r, and on x \\ r
                           |                                        |
             plausible: does s agree with people?     faithful: is r enough, and is it needed?

The task model's verdict on r reaches the extractor through a gate on each word (model.py) and
AIMLE's gradient for top-k (aimle.py). Start reading at `REFER.loss`.

Ghasemi Madani and Minervini, "REFER: An End-to-end Rationale Extraction Framework for Explanation
Regularization", 2023. Equation numbers are those of the first author's thesis.

Shapes: B examples, T tokens (word pieces and special tokens), W words, D width, C classes.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aimle import AIMLE
from batches import Batch
from model import Encoder
from settings import Settings

SUFF_MARGIN = 0.1  # m_s
COMP_MARGIN = 1.0  # m_c


class Head(nn.Linear):
    """A linear layer that stays out of bfloat16, whose three digits would tie many scores."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))


class Extractor(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.head = encoder, Head(encoder.config.width, 1)

    def forward(self, batch: Batch) -> Tensor:
        """A score for each word, (B, W): the mean of its pieces'. People highlight words, not pieces."""
        hidden = self.encoder(batch.ids, batch.types, batch.mask)  # (B, T, D)
        return batch.to_words(self.head(hidden).squeeze(-1))


class TaskModel(nn.Module):
    def __init__(self, encoder: Encoder, n_labels: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, Head(encoder.config.width, n_labels)

    def forward(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        """Logits (B, C) for the whole input, or for only the words where `keep`, (B, W), is 1."""
        inputs = (batch.ids, batch.types, batch.mask) if keep is None else delete(batch, keep)
        return self.head(self.encoder(*inputs, first_only=True)[:, 0])


def delete(batch: Batch, keep: Tensor) -> tuple[Tensor, ...]:
    """Drop the words where `keep` is 0 and close up the rest, as if they had never been typed.

    Returns the encoder's ids, types, mask and gate, each (B, T'), T' being the longest row left.
    Masking would cost as much as the whole input, and leave gaps in the positions for the model to
    read. The gate is `keep` itself at the tokens that stay: all 1, but a path for the gradient.
    """
    gate = batch.to_tokens(keep, fill=1)  # (B, T); special tokens always stay
    kept = batch.mask & (gate > 0)
    order = (~kept).argsort(dim=1, stable=True)[:, : int(kept.sum(1).max())]  # (B, T'): kept tokens first
    return tuple(x.gather(1, order) for x in (batch.ids, batch.types, kept, gate))


def plausibility_loss(scores: Tensor, batch: Batch, balance: float) -> Tensor:
    """Eq. 5.6, with the term for unhighlighted words too: without it, selecting everything is best."""
    rated = batch.words & batch.gold.any(1, keepdim=True)  # (B, W); rows with no highlight add nothing
    weight = (max(1, batch.rated_words - batch.gold_words) / max(1, batch.gold_words)) ** balance
    bce = torch.where(batch.gold, -weight * F.logsigmoid(scores), -F.logsigmoid(-scores))
    return (bce * rated).sum() / max(1, batch.rated_words)


class REFER(nn.Module):
    def __init__(self, encoder: Encoder, n_labels: int, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        encoder.dropout = settings.dropout
        self.task = TaskModel(encoder, n_labels)
        self.extractor = Extractor(copy.deepcopy(encoder))
        self.aimle = AIMLE(noise=settings.noise, target=settings.target)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The whole objective, under "loss", and its terms."""
        a_f, a_p, ks = self.settings.faithfulness, self.settings.plausibility, self.settings.k

        def ce(logits: Tensor) -> Tensor:  # (B, C) to (B,)
            return F.cross_entropy(logits, batch.labels, reduction="none", label_smoothing=self.settings.smoothing)

        def mean(losses: Tensor) -> Tensor:
            return losses.sum() / batch.examples

        whole = ce(self.task(batch))
        scores = self.extractor(batch)  # (B, W)
        task = mean(whole)  # eq. 5.1
        suff = comp = plaus = torch.zeros_like(task)
        if a_f:
            for k in ks:
                r = self.aimle(scores, batch.words, k)  # (B, W) of 0 and 1
                if self.settings.estimator == "none":
                    r = r.detach()
                # Each word gets its gradient from the pass that keeps it.
                rationale = ce(self.task(batch, r))
                rest = ce(self.frozen_task(batch, 1 - r))
                suff = suff + mean(F.relu(rationale - whole + SUFF_MARGIN)) / len(ks)  # eq. 5.2, 5.3
                comp = comp + mean(F.relu(whole - rest + COMP_MARGIN)) / len(ks)  # eq. 5.4, 5.5
        if a_p:
            plaus = plausibility_loss(scores, batch, self.settings.balance)
        loss = task + a_f * (suff + comp) + a_p * plaus
        return {"loss": loss, "task": task, "suff": suff, "comp": comp, "plaus": plaus}

    def frozen_task(self, batch: Batch, keep: Tensor) -> Tensor:
        """The task model's logits, with a gradient for `keep` but none for its weights.

        Here we depart from the paper. Comprehensiveness pays for a wrong answer on x \\ r. Trained on
        that, the task model can learn to spot a cut input and fail on purpose, whichever words are gone.
        """
        weights = {name: weight.detach() for name, weight in self.task.named_parameters()}
        return torch.func.functional_call(self.task, weights, (batch, keep))
