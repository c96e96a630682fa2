"""`--k auto`: how many words a text needs.

It starts from the words that score above the run's threshold, and takes more until they alone give
the label. `Method.select` still says which words those are.
"""

import torch
from torch import Tensor

from formats import Batch
from method import Method

GROWTH = 1.25  # of the count at each try, so that a long text takes few tries


def as_many_as_needed(
    model: Method, batch: Batch, scores: Tensor, is_predicted: Tensor, threshold: float | None
) -> Tensor:
    """The rationale, (B, W), for the classes in `batch.labels`. An unread word scores -inf.

    All that was read always gives the predicted class. It may never give another, which therefore
    gets no more than the words that speak for it, and perhaps none.
    """
    n = batch.words.sum(1)  # (B,)

    def above(level: float) -> Tensor:
        return (batch.words & (scores > level)).sum(1)

    most = torch.where(is_predicted, above(-torch.inf), above(0))
    count = torch.ones_like(n)
    if threshold is not None:
        count = above(threshold).clamp(min=1).where(is_predicted, count)

    def select(rows: Tensor | slice) -> Tensor:
        percent = 100 * count[rows] / n[rows]
        return model.select(scores[rows], batch.words[rows], percent[:, None])

    rows = (count < most).nonzero()[:, 0]  # those that are still to be checked
    while len(rows):
        part = batch.take(rows.tolist())
        rows = rows[model.task(part, select(rows)).argmax(1) != part.labels]
        count[rows] = (count[rows] * GROWTH).ceil().long().minimum(most[rows])
        rows = rows[count[rows] < most[rows]]
    return select(slice(None)) * (most > 0)[:, None]
