"""What the training loop and the metrics ask of REFER, and of every baseline.

Shapes: B examples, W words, C classes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from aimle import top_k_percent
from formats import Batch, Schema
from settings import Settings


class Answer(NamedTuple):
    logits: Tensor  # (B, C)
    seen: Batch  # what the task model read
    scores: Any = None  # (B, W), where a ranking chose what it read
    sentences: Sequence[Any] = ()  # one a row, where the method writes them


class Signed(NamedTuple):
    scores: Tensor  # (B, W): what the words are ranked by
    effects: Tensor  # (B, W): above 0 where a word speaks for the class, and below 0 against it


class Method(nn.Module):
    defaults: Mapping[str, Any] = frozendict()  # settings, where they are not the preset's
    fixed: Mapping[str, Any] = frozendict()  # settings that it has no use for, or that define it
    # The parts that train in turn, each with its share of the epochs. "" is the whole model.
    stages: Mapping[str, float] = frozendict({"": 1})
    reads_rationale = False  # whether it predicts from the top k% alone
    writes = False  # whether it explains in words, with a T5
    differentiable = True  # whether its logits have a gradient in the input
    can_say_why = False  # whether it can write a sentence for any label that it is given
    takes_classifier = False  # whether it can explain a --classifier, and leave that as it is
    has_teacher = False  # whether it learns from a --teacher
    task: Any  # (batch, keep) to logits, as refer.TaskModel

    def __init__(self, network: Any, schema: Schema, settings: Settings) -> None:
        super().__init__()
        self.config = network.config
        self.schema = schema
        self.settings = settings
        self.stage = ""  # the part that is being trained
        network.dropout = settings.dropout
        self.build(network)

    def build(self, network: Any) -> None:
        """Make the method's parts from the pretrained network."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The whole objective, under "loss", and any of its terms that should be logged."""
        raise NotImplementedError

    def scores(self, batch: Batch) -> Tensor | Signed:
        """How much each word matters, (B, W). If `Signed`, to the class in `batch.labels`."""
        raise NotImplementedError

    def select(self, scores: Tensor, words: Tensor, percent: float | Tensor) -> Tensor:
        """Which k% of the words are the rationale, as (B, W) of 0 and 1. Every use comes here."""
        return top_k_percent(scores, words, percent)

    def answer(self, batch: Batch) -> Answer:
        return Answer(self.task(batch), batch)

    def unguided(self) -> set[nn.Parameter]:
        """The weights that learn at the `unguided_lr` share of the learning rate."""
        return set()

    def ce(self, logits: Tensor, batch: Batch) -> Tensor:
        """The cross-entropy against the gold label: (B, C) to (B,)."""
        smoothing = self.settings.smoothing
        return F.cross_entropy(logits, batch.labels, reduction="none", label_smoothing=smoothing)


def of_class(values: Tensor, labels: Tensor) -> Tensor:
    """(B, C) to (B,)."""
    return values.gather(1, labels[:, None])[:, 0]


def mean(losses: Tensor, batch: Batch) -> Tensor:
    """A step may run as several batches. Divided by the rows of the whole step, they add up."""
    return losses.sum() / len(batch.step)
