"""Extractors that are fitted to a task model once that is trained, and leave it as it is.

With --classifier the task model is the user's own, and the rows need no labels.
The letters in shapes are refer.py's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from baselines.explainers import EXPLAINERS
from formats import Batch
from method import mean
from model import Encoder
from refer import REFER, effects_on, plausibility_loss


class Fitted(REFER):
    """REFER's effect loss, and its plausibility loss if there are highlights."""

    stages = frozendict(task=1, extractor=1)
    fixed = frozendict(faithfulness=1.0, effect=4.0, estimator="none")
    takes_classifier = True
    effect_ks = (5, 10, 20, 50)  # one more than REFER's: its recipe was tuned with these

    def build(self, encoder: Encoder) -> None:
        super().build(encoder)
        if self.settings.classifier:
            self.stages = frozendict(extractor=1)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.stage == "task":
            task = mean(self.ce(self.task(batch), batch), batch)
            return dict(loss=task, task=task)
        marks, effects = self.extractor.rate(batch)
        assert effects is not None
        effect = self.settings.effect * self.effect_loss(effects, batch)
        plaus = plausibility_loss(marks, batch, self.settings.balance)
        return dict(loss=effect + self.settings.plausibility * plaus, effect=effect, plaus=plaus)


class L2E(Fitted):
    """Learning to explain (Situ et al. 2021): copy a slow explainer's scores."""

    has_teacher = True

    def effect_loss(self, effects: Tensor, batch: Batch) -> Tensor:
        self.task.eval()
        with torch.no_grad():
            predicted = self.task(batch).argmax(1)
            # Mostly for the predicted class, and at times for any, so that --label works too.
            any_class = torch.randint_like(predicted, effects.shape[1])
            labels = predicted.where(torch.randint_like(predicted, 4) > 0, any_class)
            teacher = EXPLAINERS[self.settings.teacher].rank(self, replace(batch, labels=labels))
        # Only the order within a row counts, and a sure prediction's scores are tiny.
        teacher = teacher / teacher.abs().amax(1, keepdim=True).clamp(min=1e-9)  # (B, W)
        ours = effects_on(labels, effects)
        return mean((ours - teacher).square().sum(1) / batch.words.sum(1), batch)
