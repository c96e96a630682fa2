"""The methods that the paper compares REFER with. The letters in shapes are refer.py's."""

import copy

import torch
from torch import Tensor

from baselines.explainers import attribute
from formats import Batch
from hardware import send
from method import Answer, Method, mean
from model import Encoder
from refer import REFER, Extractor, Head, TaskModel, delete, plausibility_loss

AGREEMENT = 0.5  # the weight of SGT's and A2R's divergence


# REFER as printed, and UNIREX (Chan et al. 2022) --------------------------------------------------


class PaperREFER(REFER):
    """Equations 5.1 to 5.6 with no remedy, and the authors' settings and one-sided estimator."""

    as_printed = True
    defaults = frozendict(smoothing=0.0, balance=1.0, unguided_lr=1.0, noise=1.0, target=1.0)
    fixed = frozendict(effect=0.0)
    aimle_options = frozendict(
        row=torch.inf, first_beta=0.0, beta_step=1e-4, central=False, centre=False
    )


class UnirexDLM(REFER):
    """No gradient through top-k, so only the highlights teach the extractor."""

    as_printed = True
    defaults = frozendict(smoothing=0.0)
    fixed = frozendict(estimator="none", noise=0.0, effect=0.0)


class UnirexSLM(UnirexDLM):
    """The extractor is a second head on the task model's encoder."""

    def build(self, encoder: Encoder) -> None:
        super().build(encoder)
        self.extractor.encoder = encoder


# Classifiers of the whole input -------------------------------------------------------------------


class Baseline(Method):
    """A classifier, explained by gradient x input. --plausibility gives the paper's +P variant."""

    defaults = frozendict(plausibility=0.0)
    fixed: frozendict = frozendict(faithfulness=0.0, effect=0.0, estimator="none")

    def build(self, encoder: Encoder) -> None:
        self.task = TaskModel(encoder, self.schema.outputs)

    def scores(self, batch: Batch) -> Tensor:
        return attribute(self.task, batch)[1]

    def on_rationales(self, batch: Batch, scores: Tensor) -> Tensor:
        """The task model's logits on the top k% alone, for each k: (ks, B, C)."""
        rationales = [self.select(scores.detach(), batch.words, k) for k in self.settings.k]
        return torch.stack([self.task(batch, r) for r in rationales])

    def task_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        """Of logits (B, C), or the mean over (ks, B, C)."""
        by_k = logits.view(-1, *logits.shape[-2:])
        return torch.stack([mean(self.ce(each, batch), batch) for each in by_k]).mean()

    def total(self, batch: Batch, scores: Tensor, task: Tensor, divergence: Tensor) -> dict:
        """divergence: (ks, B)."""
        divergence = mean(divergence.mean(0), batch)
        plaus = torch.zeros_like(task)
        if self.settings.plausibility:
            plaus = plausibility_loss(scores, batch, self.settings.balance)
        loss = task + AGREEMENT * divergence + self.settings.plausibility * plaus
        return {"loss": loss, "task": task, "divergence": divergence, "plaus": plaus}


def kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q), of logits (..., C)."""
    return (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)


class Plain(Baseline):
    """The classifier alone. With `--explainer ig` it is the paper's AA (IG)."""

    fixed = Baseline.fixed | frozendict(plausibility=0.0, highlights=1.0)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        task = self.task_loss(batch, self.task(batch))
        return {"loss": task, "task": task}


class Judge(Plain):
    """For the audit. It sees only inputs cut at random, so no selection is news to it."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        draws = torch.rand(batch.words.shape)
        shares = torch.rand(len(batch.rows), 1).sqrt()  # each row keeps its own, on average 2/3
        keep = send(draws < shares, self.settings.device).float()
        task = self.task_loss(batch, self.task(batch, keep))
        return {"loss": task, "task": task}


class SGT(Baseline):
    """Saliency guided training (Ismail et al. 2021): predict the same from the top words alone."""

    # A compiled graph takes one backward pass, and this takes two.
    fixed = Baseline.fixed | frozendict(compile=False)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        guided = self.settings.plausibility > 0
        whole, scores = attribute(self.task, batch, trained=True, twice=guided)
        task = self.task_loss(batch, whole)
        return self.total(batch, scores, task, kl(whole, self.on_rationales(batch, scores)))


# Classifiers of the rationale alone ---------------------------------------------------------------


class SelectThenPredict(Baseline):
    reads_rationale = True

    def answer(self, batch: Batch) -> Answer:
        scores = self.scores(batch)
        seen = delete(batch, self.select(scores, batch.words, max(self.settings.k)))
        return Answer(self.task(seen), seen, scores)


class FRESH(SelectThenPredict):
    """Jain et al. 2020: first train a ranker, then a classifier that only ever sees the top k%.

    The ranker is a classifier of whole inputs, explained by gradient x input. In +P it is an
    extractor, trained on highlights.
    """

    stages = frozendict(ranker=1, task=1)

    def build(self, encoder: Encoder) -> None:
        super().build(encoder)
        encoder = copy.deepcopy(encoder)
        guided = self.settings.plausibility > 0
        self.ranker = Extractor(encoder) if guided else TaskModel(encoder, self.schema.outputs)

    def scores(self, batch: Batch) -> Tensor:
        self.ranker.eval()
        if isinstance(self.ranker, TaskModel):
            return attribute(self.ranker, batch)[1]
        return self.ranker(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.stage != "ranker":
            with torch.no_grad():
                scores = self.scores(batch)
            task = self.task_loss(batch, self.on_rationales(batch, scores))
        elif self.settings.plausibility:
            plaus = plausibility_loss(self.ranker(batch), batch, self.settings.balance)
            return {"loss": plaus, "plaus": plaus}
        else:
            task = self.task_loss(batch, self.ranker(batch))
        return {"loss": task, "task": task}


class A2R(SelectThenPredict):
    """Yu et al. 2021. The task model reads the top k%, which gives the extractor no gradient.

    So it learns from a second, soft one, which reads every token but weighs them by softmax(s).
    The two are pulled to agree.
    """

    def build(self, encoder: Encoder) -> None:
        super().build(encoder)
        self.extractor = Extractor(copy.deepcopy(encoder))
        self.soft_encoder = copy.deepcopy(encoder)
        self.soft_head = Head(encoder.config.width, self.schema.outputs)

    def scores(self, batch: Batch) -> Tensor:
        return self.extractor(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        scores = self.extractor(batch)
        weights = batch.to_tokens(scores, fill=-torch.inf).softmax(1)  # (S, T)
        hidden = self.soft_encoder(batch.ids, batch.types, batch.mask)
        pooled = (weights[..., None] * hidden).sum(1)  # (S, D)
        soft = self.soft_head(pooled).view(len(scores), -1)  # (B, C)
        hard = self.on_rationales(batch, scores)  # (ks, B, C)

        middle = soft.log_softmax(-1).logaddexp(hard.log_softmax(-1))
        jensen_shannon = (kl(soft, middle) + kl(hard, middle)) / 2
        task = self.task_loss(batch, soft) + self.task_loss(batch, hard)
        return self.total(batch, scores, task, jensen_shannon)
