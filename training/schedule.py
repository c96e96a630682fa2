"""Each step's rows, learning rate and random draws.

All three follow from the seed and the step's number, so a resumed run repeats them exactly.
"""

import math

import numpy as np
import torch

from formats import Row, by_length, within_budget
from hardware import ranks
from settings import Settings

WARM_UP = 0.1  # the share of the steps over which the learning rate rises; it then falls to 0
CURVE = 4  # the fewest validations that draw a training curve


class Schedule:
    """Steps count from 1."""

    def __init__(self, rows: list[Row], settings: Settings, share_of_epochs: float) -> None:
        self.all_rows = rows
        self.settings = settings
        self.per_epoch = math.ceil(len(rows) / settings.batch_size)
        steps = math.ceil(share_of_epochs * settings.epochs) * self.per_epoch
        self.steps = min(steps, settings.max_steps or steps)
        self.batches: list[list[Row]] = []  # of the current epoch

    def rows(self, step: int) -> list[Row]:
        epoch, place = divmod(step - 1, self.per_epoch)
        if place == 0 or not self.batches:
            rng = np.random.default_rng([self.settings.seed, epoch])
            self.batches = by_length(self.all_rows, self.settings.batch_size, rng)
        return self.batches[place]

    def lr(self, step: int) -> float:
        peak = math.ceil(WARM_UP * self.steps)
        falling = (self.steps - step + 1) / (self.steps - peak + 1)
        return self.settings.lr * min(step / peak, falling)

    def seed(self, step: int) -> None:
        """For the step's noise and dropout. The CPU's generator keeps 32 bits, so we mix first."""
        mixed = np.random.SeedSequence([self.settings.seed, step, ranks.RANK])
        torch.manual_seed(mixed.generate_state(1).item())

    def ends_epoch(self, step: int) -> bool:
        return step % self.per_epoch == 0 or step == self.steps

    def samples_curve(self, step: int) -> bool:
        """A run of few epochs also validates in between, only for its log."""
        gap = math.ceil(self.steps / CURVE)
        return 5 <= gap < self.per_epoch and step % gap == 0


def in_parts(rows: list[Row], tokens: int, ks: int) -> list[list[Row]]:
    """A row is held about three times over: in the extractor, whole, and cut in two.

    Each further k adds one, and so shrinks the parts.
    """
    return within_budget(rows, tokens * 3 // (2 + ks))
