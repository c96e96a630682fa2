"""Top-k%, and a gradient through it: AIMLE, adaptive implicit maximum likelihood estimation.

    aimle = AIMLE()
    r = aimle(scores, candidates, 50)   # exactly 0 or 1, yet loss.backward() reaches `scores`

Top-k is a step function, so its true gradient is zero almost everywhere. AIMLE asks instead: if
the scores moved a finite step along the incoming gradient, which choices would flip?
This file needs only torch, so it can be copied out alone.

Minervini, Franceschi and Niepert, "Adaptive Perturbation-Based Gradient Estimation for Discrete
Latent Variable Models", AAAI 2023.

Shapes: B rows, W items a row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

type Percent = float | Tensor  # one number, or (B, 1) for one a row


def top_k_percent(scores: Tensor, candidates: Tensor, percent: Percent) -> Tensor:
    """Mark the best max(1, round(n * percent / 100)) of each row's n candidates.

    scores: (B, W). candidates: (B, W) bool, False on padding. Ties go to the earlier item.
    Returns (B, W) of 0 and 1, in the dtype of `scores`.
    """
    n = candidates.sum(-1, keepdim=True)  # (B, 1)
    # A tensor divisor, because CUDA multiplies by a number's reciprocal and so misses exact halves.
    share = n * percent / torch.full_like(n, 100)
    count = share.round().clamp(min=1)
    scores = scores.masked_fill(~candidates, -torch.inf)
    order = scores.argsort(dim=-1, descending=True, stable=True)
    rank = order.argsort(dim=-1)  # (B, W): 0 for the best item
    return (candidates & (rank < count)).to(scores.dtype)


class TopK(torch.autograd.Function):
    """This is where the gradient crosses top-k. With s the scores, and g = dL/dr:

    forward     r     = top_k(s + noise)
    backward    dL/ds = (top_k(s + noise + step * g) - top_k(s + noise - step * g)) / (2 * step)
    """

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, candidates: Tensor, percent: Percent, aimle: AIMLE
    ) -> Tensor:
        uniform = torch.rand_like(scores).clamp(min=1e-20)
        gumbel = -torch.log(-uniform.log())
        noisy = scores + aimle.noise * gumbel  # so that items near the cut take turns
        # `backward` gets the same noise: only then is a flipped choice due to its step alone.
        ctx.save_for_backward(scores, noisy, candidates)
        ctx.percent = percent
        ctx.aimle = aimle
        return aimle.select(noisy, candidates, percent)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        scores, noisy, candidates = ctx.saved_tensors
        aimle = ctx.aimle
        g = g.masked_fill(~candidates, 0)
        if aimle.gradient:  # another estimator, with a rule of its own
            return aimle.gradient(scores, noisy, candidates, ctx.percent, g), None, None, None

        step = aimle.step(scores, candidates, g)  # the paper's lambda
        step_back = step if aimle.central else 0  # 0 gives the one-sided form
        better = aimle.select(noisy - step * g, candidates, ctx.percent)
        worse = aimle.select(noisy + step_back * g, candidates, ctx.percent)
        change = worse - better  # -1 where an item should enter the top k%, +1 where it should go
        aimle.adapt(change, candidates, g)
        gradient = torch.where(step > 0, change / (step + step_back), 0)
        gradient = gradient.where(g.isfinite(), g)  # a loss scaler must see an overflow
        return gradient, None, None, None  # one for each argument of `forward`


# At a small k, AIMLE's `target` may be out of reach, and a longer step only shrinks the gradient.
LARGEST_BETA = 10.0


class AIMLE(nn.Module):
    """`TopK` as a layer. It holds what the backward pass tunes as it goes: the size of its step."""

    gradient: Any = None  # a subclass may define it, in place of the finite difference

    def __init__(
        self,
        noise: float = 1.0,  # the scale of the Gumbel noise
        target: float = 4.0,  # the step is tuned to flip this many choices...
        row: float = 20.0,  # ...in this many items, so long rows flip more. The paper's is inf
        first_beta: float = 0.5,  # beta is the step's size, relative to the scores
        beta_step: float = 0.02,  # how far a backward pass moves beta
        central: bool = True,  # step both ways (less biased), or one way as in the REFER paper
        centre: bool = True,  # leave each row's mean score out of the step's size
        select: Callable = top_k_percent,  # or any other rule from scores to a choice
    ) -> None:
        super().__init__()
        self.select = select
        self.noise = noise
        self.target = target
        self.row = row
        self.beta_step = beta_step
        self.central = central
        self.centre = centre
        # Buffers, so that a checkpoint holds them.
        self.beta = nn.Buffer(torch.tensor(float(first_beta)))
        self.flips = nn.Buffer(torch.tensor(1.0))

    def forward(self, scores: Tensor, candidates: Tensor, percent: Percent) -> Tensor:
        """As `select`; in training mode also noisy and differentiable."""
        if self.training:
            return TopK.apply(scores.float(), candidates, percent, self)
        return self.select(scores, candidates, percent)

    def step(self, scores: Tensor, candidates: Tensor, g: Tensor) -> Tensor:
        """lambda, such that |lambda * g| = beta * |scores|, whatever the scale of the loss."""
        scores = scores.masked_fill(~candidates, 0)
        if self.centre:
            # Top-k is blind to a row's mean, so the mean drifts freely and would drag lambda along.
            n = candidates.sum(-1, keepdim=True).clamp(min=1)
            scores = scores - candidates * scores.sum(-1, keepdim=True) / n
        size = g.norm()
        return torch.where(size > 0, self.beta * scores.norm() / size, 0)

    def adapt(self, change: Tensor, candidates: Tensor, g: Tensor) -> None:
        """The A in AIMLE. Too short a step flips nothing, and too long a one is biased."""
        length = (candidates.sum(-1) / self.row).clamp(min=1)  # (B,): in units of `row` items
        flips = change.abs().sum(-1) / length
        # Where g is 0, or has overflowed, the flips say nothing about the step.
        informed = (g.any() & g.isfinite().all()).float()
        self.flips.lerp_(flips.mean(), 0.1 * informed)  # a running mean
        move = torch.where(self.flips < self.target, self.beta_step, -self.beta_step)
        self.beta.add_(move * informed).clamp_(0, LARGEST_BETA)


# The simpler estimators, which show what AIMLE buys -----------------------------------------------


class IMLE(AIMLE):
    """A fixed lambda (Niepert et al. 2021), which has to suit the scale of the loss."""

    def step(self, scores: Tensor, candidates: Tensor, g: Tensor) -> Tensor:
        return g.new_full((), 1000.0)


class StraightThrough(AIMLE):
    """As if top-k were the identity: dL/ds = dL/dr."""

    def gradient(
        self, scores: Tensor, noisy: Tensor, candidates: Tensor, percent: Percent, g: Tensor
    ) -> Tensor:
        return g


class NoGradient(AIMLE):
    def forward(self, scores: Tensor, candidates: Tensor, percent: Percent) -> Tensor:
        return super().forward(scores.detach(), candidates, percent)


ESTIMATORS = {"aimle": AIMLE, "imle": IMLE, "ste": StraightThrough, "none": NoGradient}
