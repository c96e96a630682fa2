"""REFER: a classifier, and an extractor that marks the words behind its predictions.

    x --> extractor --> scores s --> top k% --> rationale r --> task model, on x, r and x \\ r
                           |                                        |
             plausible: does s agree with people?     faithful: is r enough, and is it needed?

x \\ r, "the rest", is the input without the rationale's words. The task model's loss on r and on
the rest reaches the extractor in two hops: through the gate on each word (model.py) to r, and
then through top-k (aimle.py) to s. docs/method.md follows one example, with real numbers.

We add a fourth loss, `effect_loss`, by which the extractor also learns to predict what deleting
words does to each class. So a score is for a class: a word speaks for it, or against it.

Ghasemi Madani and Minervini, "REFER: An End-to-end Rationale Extraction Framework for Explanation
Regularization", 2023. Equation numbers are those of the first author's thesis.

Shapes: B examples, T tokens (word pieces and special tokens), W words, D width, C classes,
S sequences (B, or in multiple choice B * C).

A `Batch` has, for each token (S, T): `ids`, `types`, `mask` (False on padding) and `word_index`;
for each word (B, W): `words` (False on padding) and `gold` (True where people highlighted it);
and `labels` (B,). `to_words`, `to_classes` and `to_tokens` carry values between the two. Its `rows`
are the examples before padding, and `step` is all the rows of the step, which may run in parts.
"""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aimle import ESTIMATORS
from formats import Batch
from method import Method, Signed, mean, of_class
from model import Encoder

SUFF_MARGIN = 0.1  # sufficiency, "r is enough": the loss on r should be this far below that on x
COMP_MARGIN = 1.0  # comprehensiveness, "r is needed": the loss on the rest, this far above it
EFFECT_SCALE = 4.0  # from a mean of scores to a probability. It sets how large the scores grow
LONG = 64  # words: a row with more learns its effects from slopes, and not from cuts
PULL = 0.4  # how far people's highlights move a score, for each unit of the plausibility weight


class REFER(Method):
    as_printed = False  # True undoes the two places below where we hold back a gradient
    aimle_options: frozendict = frozendict()  # beside the settings' noise and target
    effect_ks: tuple[int, ...] = (5, 15, 50)  # in percent: the cuts that `effect_loss` tries

    def build(self, encoder: Encoder) -> None:
        self.task = TaskModel(encoder, self.schema.outputs)
        by_class = self.settings.faithfulness > 0 and self.settings.effect > 0
        self.extractor = Extractor(copy.deepcopy(encoder), self.schema.outputs if by_class else 0)
        estimator = ESTIMATORS[self.settings.estimator]
        self.aimle = estimator(
            self.settings.noise, self.settings.target, select=self.select, **self.aimle_options
        )

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The objective, and its terms for the log.

        To add a term, average it with `mean`, declare its weight in settings.py, and add it to
        `loss` at the end. docs/forking.md has an example.
        """
        faithfulness = self.settings.faithfulness
        plausibility = self.settings.plausibility
        # The rationale's size in percent: one, or several to average over.
        ks = self.settings.k if faithfulness else ()

        on_whole = self.ce(self.task(batch), batch)  # (B,)
        task = mean(on_whole, batch)  # eq. 5.1
        if not (faithfulness or plausibility):  # then nothing would train the extractor
            return dict(loss=task, task=task)

        marks, effects = self.extractor.rate(batch)  # (B, W) and (B, C, W): see `Extractor`
        scores = marks  # all that the paper's extractor has
        if effects is not None:  # for the gold label here, and in use for the predicted one
            scores = self.blend(marks, effects, batch.labels).scores

        # Both hinges measure from the loss on x. Here we depart from the paper, and hold that
        # still: otherwise sufficiency is also won by doing worse on x, which trains against the
        # labels.
        level = on_whole if self.as_printed else on_whole.detach()

        suff = comp = effect = plaus = torch.zeros_like(task)
        for k in ks:
            r = self.aimle(scores, batch.words, k)  # (B, W): 1 on the top k% of the words, else 0
            # A word gets its gradient from the pass that keeps it, so from one of these two.
            on_r = self.ce(self.task(batch, r), batch)
            on_rest = self.ce(self.task_on_rest(batch, 1 - r), batch)
            not_enough = F.relu(on_r - level + SUFF_MARGIN)  # eq. 5.2, 5.3
            not_needed = F.relu(level - on_rest + COMP_MARGIN)  # eq. 5.4, 5.5
            suff = suff + mean(not_enough, batch) / len(ks)
            comp = comp + mean(not_needed, batch) / len(ks)
        if effects is not None:
            effect = self.settings.effect * self.effect_loss(effects, batch)
        if plausibility:
            plaus = plausibility_loss(marks, batch, self.settings.balance)  # eq. 5.6

        loss = task + faithfulness * (suff + comp + effect) + plausibility * plaus
        return dict(loss=loss, task=task, suff=suff, comp=comp, effect=effect, plaus=plaus)

    def effect_loss(self, effects: Tensor, batch: Batch) -> Tensor:
        """The effects, (B, C, W), should say what deleting words does to the task model."""
        short = [i for i, row in enumerate(batch.rows) if len(row.gold) <= LONG]
        long = [i for i, row in enumerate(batch.rows) if len(row.gold) > LONG]
        errors = []
        self.task.eval()  # dropout would only blur what there is to learn
        if short:
            errors.append(self.error_on_cuts(effects[short], batch.take(short)))
        if long:
            errors.append(self.error_on_slopes(effects[long], batch.take(long)))
        self.task.train(self.training)
        return mean(torch.cat(errors), batch)

    def error_on_cuts(self, effects: Tensor, batch: Batch) -> Tensor:
        """For any cut, the effects of r less those of the rest should give p(r) - p(rest). (B,)

        That difference is comprehensiveness less sufficiency, so the words with the highest
        effects make the most faithful rationale. The idea is FastSHAP's (Jethani et al. 2022).
        """
        n = batch.words.sum(1, keepdim=True)  # (B, 1)
        errors = []
        for k in self.effect_ks:
            r = self.select(draw_ranking(effects, batch), batch.words, k)  # (B, W)
            with torch.no_grad():
                actual = self.task(batch, r).softmax(1) - self.task(batch, 1 - r).softmax(1)
            signs = 2 * r[:, None] - 1  # (B, 1, W): +1 on r, and -1 on the rest
            predicted = EFFECT_SCALE * (signs * effects).sum(2) / n  # (B, C)
            errors.append((predicted - actual).square().sum(1))
        return torch.stack(errors).mean(0)

    @torch.enable_grad()
    def error_on_slopes(self, effects: Tensor, batch: Batch) -> Tensor:
        """A word's effect should follow the slope of a class's logit in its gate (model.py). (B,)

        A cut gives one number, which is too little to share out among hundreds of words. A slope
        is only a local estimate, but one backward pass gives every word its own.
        """
        n = batch.words.sum(1)  # (B,)
        any_class = torch.randint_like(batch.labels, effects.shape[1])
        noise = torch.randn_like(effects[:, 0])  # (B, W)
        r = self.select(noise, batch.words, 50).requires_grad_()  # a random half of the words
        lead = self.task(batch, r) - self.task(batch, 1 - r)  # (B, C): of r over the rest
        lead = lead - lead.mean(1, keepdim=True)  # as the effects are
        (slopes,) = torch.autograd.grad(of_class(lead, any_class).sum(), r)  # (B, W)
        # In units of the row's usual slope. asinh keeps a few words from dwarfing the others.
        usual = slopes.abs().sum(1) / n
        actual = torch.asinh(slopes / usual[:, None].clamp(min=1e-12))
        return (effects_on(any_class, effects) - actual).square().sum(1) / n

    def task_on_rest(self, batch: Batch, keep: Tensor) -> Tensor:
        """The task model's logits, with a gradient for `keep` but none for its weights.

        Here we depart from the paper. Comprehensiveness pays for a wrong answer on the rest.
        Trained on that, the task model can learn to spot a cut input and fail on purpose,
        whichever words are gone.
        """
        if self.as_printed:
            return self.task(batch, keep)
        detached = {name: weight.detach() for name, weight in self.task.named_parameters()}
        return torch.func.functional_call(self.task, detached, (batch, keep))

    def scores(self, batch: Batch) -> Tensor | Signed:
        marks, effects = self.extractor.rate(batch)
        return marks if effects is None else self.blend(marks, effects, batch.labels)

    def blend(self, marks: Tensor, effects: Tensor, labels: Tensor) -> Signed:
        """A word's score is its effect on the row's label, pulled toward what people would mark.

        tanh levels off, so among the words that they would surely mark, the effect decides.
        """
        effect = effects_on(labels, effects)  # (B, W)
        pull = PULL * self.settings.plausibility * torch.tanh(marks / 2)
        return Signed(effect + pull, effect)

    def unguided(self) -> set[nn.Parameter]:
        """Where AIMLE is the extractor's only teacher it is a noisy one, so go slowly."""
        if self.settings.plausibility or self.extractor.effect_head:
            return set()
        return set(self.extractor.parameters()) - set(self.task.parameters())


def effects_on(classes: Tensor, effects: Tensor) -> Tensor:
    """Of each word's effects on every class, (B, C, W), those on its row's one, (B, W)."""
    return effects.take_along_dim(classes[:, None, None], dim=1).squeeze(1)


def draw_ranking(effects: Tensor, batch: Batch) -> Tensor:
    """(B, W), whose top k% is a cut to learn from: half noise, and half the effects on any class.

    The extractor is judged on the cuts that it chooses, so it learns most from cuts near those.
    """
    any_class = torch.randint_like(batch.labels, effects.shape[1])
    own = effects_on(any_class, effects.detach())  # (B, W)
    size = (own.square().sum(1) / batch.words.sum(1)).sqrt()  # (B,); padding has no effect
    return own / size[:, None].clamp(min=1e-6) + torch.randn_like(own)


def plausibility_loss(scores: Tensor, batch: Batch, balance: float) -> Tensor:
    """Binary cross-entropy of the scores against the human highlight, on the rows that have one.

    Eq. 5.6 has only the term for highlighted words, which selecting everything would minimise.
    Those words are the fewer, and `balance` can weigh them up: at 0 not at all, and at 1 to as
    much as all the others together.
    """
    # As in `mean`, we count over the whole step, of which this batch may be a part.
    highlights = [row.gold for row in batch.step if row.gold.any()]
    n_words = sum(map(len, highlights))
    n_gold = sum(int(gold.sum()) for gold in highlights)
    weight = (max(1, n_words - n_gold) / max(1, n_gold)) ** balance

    losses = torch.where(batch.gold, -weight * F.logsigmoid(scores), -F.logsigmoid(-scores))
    counted = batch.words & batch.gold.any(1, keepdim=True)  # (B, W)
    return (losses * counted).sum() / max(1, n_words)


class Extractor(nn.Module):
    def __init__(self, encoder: Encoder, outputs: int = 0) -> None:
        """`outputs` is the task model's. With 0 this is the paper's extractor, of one head."""
        super().__init__()
        self.encoder = encoder
        self.head = Head(encoder.config.width, 1)
        self.effect_head = None
        if outputs:
            self.effect_head = Head(encoder.config.width, outputs)
            # They start by saying nothing. With no highlights, the first must stay so.
            for weight in (*self.head.parameters(), *self.effect_head.parameters()):
                nn.init.zeros_(weight)

    def forward(self, batch: Batch) -> Tensor:
        return self.rate(batch)[0]

    def rate(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """For each word, the logit that people would mark it, and its effect on each class.

        A word gets the mean of its pieces', since people highlight whole words.
        """
        hidden = self.encoder(batch.ids, batch.types, batch.mask)  # (S, T, D)
        marks = batch.to_words(self.head(hidden).squeeze(-1))  # (B, W)
        if self.effect_head is None:
            return marks, None
        effects = batch.to_classes(self.effect_head(hidden))  # (B, C, W)
        return marks, effects - effects.mean(1, keepdim=True)  # what one class gains, others lose


class TaskModel(nn.Module):
    def __init__(self, encoder: Encoder, outputs: int) -> None:
        """`outputs` is C, or 1 in multiple choice, where each choice is rated on its own."""
        super().__init__()
        self.encoder = encoder
        self.head = Head(encoder.config.width, outputs)

    def forward(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        """Logits (B, C) for the whole input, or for only the words where `keep`, (B, W), is 1."""
        if keep is not None:
            batch = delete(batch, keep)
        first = self.encoder(batch.ids, batch.types, batch.mask, batch.gate, first_only=True)
        return self.head(first).view(len(batch.rows), -1)  # from (S, 1, outputs)

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For explainers that take a gradient in the input: the vectors of `ids`, and padding's."""
        padding = 1 if self.encoder.config.family == "roberta" else 0
        return self.encoder.tokens(ids), self.encoder.tokens.weight[padding]


def delete(batch: Batch, keep: Tensor) -> Batch:
    """Drop the words where `keep` is 0 and close up the rest, as if they had never been typed.

    Masking would cost as much as the whole input, and leave gaps in the positions for the model to
    read. The gate is `keep` itself at the tokens that stay: all 1, but a path for the gradient.
    """
    gate = batch.to_tokens(keep, fill=1)  # (S, T); special tokens and choices always stay
    kept = batch.mask & (gate > 0)
    order = (~kept).argsort(dim=1, stable=True)  # kept tokens first
    order = order[:, : int(kept.sum(1).max())]  # this waits for a GPU, but leaves it less to do
    return replace(
        batch,
        ids=batch.ids.gather(1, order),
        types=batch.types.gather(1, order),
        word_index=batch.word_index.where(kept, -1).gather(1, order),
        mask=kept.gather(1, order),
        gate=gate.gather(1, order),
    )


class Head(nn.Linear):
    """A linear layer that stays out of bfloat16, whose three digits would tie many scores."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))
