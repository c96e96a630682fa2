"""Top-k%, and a gradient through it: AIMLE, adaptive implicit maximum likelihood estimation. Needs only torch.

    select = AIMLE()
    r = select(scores, candidates, 50)   # exactly 0 or 1, yet loss.backward() reaches `scores`

Top-k is a step function, so its true gradient is zero almost everywhere. AIMLE asks instead: if
the scores moved a finite step along the incoming gradient, which choices would flip?

Minervini, Franceschi and Niepert, "Adaptive Perturbation-Based Gradient Estimation for Discrete
Latent Variable Models", AAAI 2023.

Shapes: B rows, W items a row.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


def top_k_percent(scores: Tensor, candidates: Tensor, percent: float | Tensor) -> Tensor:
    """Mark the best max(1, round(n * percent / 100)) of each row's n candidates.

    scores: (B, W). candidates: (B, W) bool. percent: one number, or (B, 1) for one a row.
    Ties go to the earlier item. Returns (B, W) of 0 and 1, in the dtype of `scores`.
    """
    n = candidates.sum(-1, keepdim=True)  # (B, 1)
    # A tensor divisor, because CUDA multiplies by a number's reciprocal and so misses exact halves.
    count = (n * percent / torch.full_like(n, 100)).round().clamp(min=1)
    order = scores.masked_fill(~candidates, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    in_top = torch.arange(scores.shape[-1], device=scores.device) < count  # (B, W), by rank
    return (torch.zeros_like(candidates).scatter(-1, order, in_top) & candidates).to(scores.dtype)


@dataclass(eq=False)
class AIMLE(nn.Module):
    """Top-k% whose backward pass is a finite difference with a step that tunes itself."""

    noise: float = 1.0  # scale of the Gumbel noise that is added to the scores in training
    target: float = 4.0  # the step is tuned to flip this many choices a row
    row: float = 20.0  # `target` is for this many items, so longer rows flip more. inf is the AIMLE paper's rule
    first_beta: float = 0.5  # beta is the step's size, relative to the scores
    beta_step: float = 0.02  # how far a backward pass moves beta
    central: bool = True  # difference both ways (less biased), or one way as in the REFER paper
    centre: bool = True  # size the step by the scores less their row's mean, or by the scores as in the AIMLE paper

    def __post_init__(self) -> None:
        super().__init__()
        self.beta = nn.Buffer(torch.tensor(float(self.first_beta)))
        self.flips = nn.Buffer(torch.tensor(1.0))  # a running mean

    def forward(self, scores: Tensor, candidates: Tensor, percent: float | Tensor) -> Tensor:
        """As `top_k_percent`; in training mode also noisy and differentiable."""
        if not self.training:
            return top_k_percent(scores, candidates, percent)
        # Both passes get the same noise: only then is a flipped choice due to the nudge alone.
        s = scores.detach().float()
        noisy = s - self.noise * (-torch.rand_like(s).clamp(min=1e-20).log()).log()  # Gumbel
        zero = (scores.float() - s).nan_to_num(0)  # it adds nothing, but leads back to the scores
        if zero.requires_grad:  # on that way back, our estimate of dL/ds takes the place of g = dL/dr
            zero.register_hook(lambda g: self.gradient(s, noisy, candidates, percent, g))
        return top_k_percent(noisy, candidates, percent) + zero

    def step(self, scores: Tensor, candidates: Tensor, g: Tensor) -> Tensor:
        """lambda, the factor on g. It makes |lambda * g| = beta * |scores|, whatever the scale of the loss."""
        scores, g_norm = scores.masked_fill(~candidates, 0), g.norm()
        if self.centre:  # top-k is blind to a row's mean, so the mean drifts freely and would drag lambda along
            scores = scores - candidates * scores.sum(-1, keepdim=True) / candidates.sum(-1, keepdim=True).clamp(min=1)
        return torch.where(g_norm > 0, self.beta * scores.norm() / g_norm, 0)

    def gradient(self, scores: Tensor, noisy: Tensor, candidates: Tensor, percent: float | Tensor, g: Tensor) -> Tensor:
        """Estimate dL/ds from g = dL/dr, and adapt beta. All tensors are (B, W)."""
        g = g.masked_fill(~candidates, 0)
        step = self.step(scores, candidates, g)
        better = top_k_percent(noisy - step * g, candidates, percent)  # the choice after a nudge down the loss
        worse = top_k_percent((noisy + step * g) if self.central else noisy, candidates, percent)  # and up it
        change = worse - better  # -1 where an item should enter the top k%, +1 where it should leave: like dL/ds

        flips = change.abs().sum(-1) / (candidates.sum(-1) / self.row).clamp(min=1)  # (B,)
        self.flips.lerp_(flips.mean(), 0.1)  # while this is below the target, beta grows; above it, beta shrinks
        self.beta.add_(torch.where(self.flips < self.target, self.beta_step, -self.beta_step)).clamp_(min=0)
        return torch.where(step > 0, change / (2 * step if self.central else step), 0)


# The simpler estimators, which show what AIMLE buys.
class IMLE(AIMLE):
    """The same difference with a fixed lambda (Niepert et al. 2021), which has to suit the scale of the loss."""

    def step(self, scores: Tensor, candidates: Tensor, g: Tensor) -> Tensor:
        return g.new_full((), 1000.0)


class StraightThrough(AIMLE):
    """As if top-k were the identity: dL/ds = dL/dr."""

    def gradient(self, scores: Tensor, noisy: Tensor, candidates: Tensor, percent: float | Tensor, g: Tensor) -> Tensor:
        return g.masked_fill(~candidates, 0)


class NoGradient(AIMLE):
    def forward(self, scores: Tensor, candidates: Tensor, percent: float | Tensor) -> Tensor:
        return super().forward(scores.detach(), candidates, percent)


ESTIMATORS = {"aimle": AIMLE, "imle": IMLE, "ste": StraightThrough, "none": NoGradient}
