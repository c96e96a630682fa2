"""What the training loop and the metrics ask of REFER, and of every baseline. B examples, W words, C classes."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from batches import Batch, Schema
from settings import Settings


class Method(nn.Module):
    defaults: ClassVar[dict[str, Any]] = {}  # settings, where they are not the preset's
    fixed: ClassVar[dict[str, Any]] = {}  # settings that it has no use for, or that define it
    stages: ClassVar[dict[str, float]] = {"": 1}  # the parts that train in turn, and each one's share of the steps
    reads_rationale: ClassVar[bool] = False  # whether it predicts from the top k% alone
    writes: ClassVar[bool] = False  # whether it explains in words, with a T5
    task: Any  # (batch, keep) to logits, as TaskModel

    def __init__(self, network: Any, schema: Schema, settings: Settings) -> None:
        super().__init__()
        self.config, self.schema, self.settings = network.config, schema, settings
        self.stage = ""  # the part that is being trained
        network.dropout = settings.dropout

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The whole objective, under "loss", and its terms."""
        raise NotImplementedError

    def scores(self, batch: Batch) -> Tensor:
        """How much each word matters, (B, W)."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(batch)  # DistributedDataParallel calls this

    def ce(self, logits: Tensor, batch: Batch) -> Tensor:  # cross-entropy: (B, C) to (B,)
        return F.cross_entropy(logits, batch.labels, reduction="none", label_smoothing=self.settings.smoothing)


def mean(losses: Tensor, batch: Batch) -> Tensor:
    return losses.sum() / batch.examples  # a step may run as several batches: divide by all its rows, so they add up
