"""What REFER is compared with: explainers that need no training, and the paper's other methods.

To add a method, subclass `Method` and list it in `METHODS`. To add an explainer, list it in `EXPLAINERS`.
The letters in shapes are refer.py's.
"""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from aimle import top_k_percent
from batches import Batch, Schema
from hardware import send
from method import Method, mean
from model import Encoder
from pte import EtP, PtE
from refer import REFER, Extractor, Head, TaskModel, plausibility_loss
from settings import Settings

IG_STEPS = 50
AGREEMENT = 0.5  # the weight of SGT's and A2R's divergence


# Explainers: (model, batch) to a score for each word, (B, W)
@torch.enable_grad()
def attribute(task: TaskModel, batch: Batch, trained: bool = False, twice: bool = False) -> tuple[Tensor, Tensor]:
    """The logits, and each word's vectors times the predicted logit's gradient in them, summed over its pieces.

    trained: the logits go into a loss. twice: so do the scores, which takes a second derivative.
    """
    vectors = task.embed(batch.ids)[0].requires_grad_()  # (S, T, D)
    with sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():  # the fused kernels have no second derivative
        logits = task(replace(batch, ids=vectors))
    (gradient,) = torch.autograd.grad(logits.amax(1).sum(), vectors, retain_graph=trained, create_graph=twice)
    scores = batch.to_words((vectors * gradient).sum(-1), "sum")
    return logits, scores if twice else scores.detach()


def gradient_x_input(model: Method, batch: Batch) -> Tensor:
    return attribute(model.task, batch)[1]


def in_parts(model: Method, batch: Batch, jobs: Tensor) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """Jobs are rows of (example, number). Each part has a copy of the example for each, within the token budget."""
    for part in jobs.split(max(1, model.settings.batch_tokens * len(batch.rows) // batch.ids.numel())):
        yield batch.take(part[:, 0].tolist()), part[:, 0], part[:, 1]


def blank(model: Method, batch: Batch) -> tuple[Tensor, Tensor]:
    """The token vectors (S, T, D), and the same with padding's in place of every word's: where IG's path starts."""
    vectors, pad = model.task.embed(batch.ids)
    return vectors.detach(), torch.where(batch.word[..., None] >= 0, pad, vectors).detach()


def integrated_gradients(model: Method, batch: Batch, steps: int = IG_STEPS) -> Tensor:
    """Sundararajan et al. 2017: the predicted logit's gradient, summed along the line from `blank` to the input."""
    predicted, scores = model.task(batch).argmax(1, keepdim=True), torch.zeros_like(batch.words, dtype=torch.float32)
    points, weights = (scores.new_tensor(x) for x in np.polynomial.legendre.leggauss(steps))  # on [-1, 1]
    for part, example, step in in_parts(model, batch, scores.new_ones(len(scores), steps).nonzero()):
        end, start = blank(model, part)
        along = ((points[step] + 1) / 2).repeat_interleave(len(end) // len(step))[:, None, None]  # (S, 1, 1)
        with torch.enable_grad():
            vectors = start.lerp(end, along).requires_grad_()
            logits = model.task(replace(part, ids=vectors)).gather(1, predicted[example])[:, 0]
            (gradient,) = torch.autograd.grad(logits, vectors, weights[step] / 2)
        scores.index_add_(0, example, part.to_words(((end - start) * gradient).sum(-1), "sum"))
    return scores


def completeness_gap(model: Method, batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Exact integrated gradients add up to f(x) - f(blank). Returns how far these are off, and that; (B,) each."""
    end, start = (model.task(replace(batch, ids=vectors)) for vectors in blank(model, batch))
    change = (end - start).gather(1, end.argmax(1, keepdim=True))[:, 0]
    return scores.sum(1) - change, change


def leave_one_out(model: Method, batch: Batch) -> Tensor:
    """How far the predicted class's probability falls when the word alone is deleted."""
    whole, predicted = model.task(batch).softmax(1).max(1)
    scores = torch.zeros_like(batch.words, dtype=whole.dtype)
    for part, example, word in in_parts(model, batch, batch.words.nonzero()):
        without = model.task(part, 1.0 - F.one_hot(word, scores.shape[1])).softmax(1)
        scores[example, word] = whole[example] - without.gather(1, predicted[example, None])[:, 0]
    return scores


def random(_: Method, batch: Batch) -> Tensor:
    """Standard normal, and seeded by the words: the control is the same in any batch, order or run."""
    scores = []
    for row in batch.rows:
        words = "\n".join(" ".join(text.split()) for text in row.example.texts)
        rng = np.random.default_rng(zlib.crc32(words.encode(errors="replace")))
        scores.append(torch.from_numpy(rng.standard_normal(len(row.gold), np.float32)))
    return pad_sequence(scores, batch_first=True).to(batch.words.device)


def gold(model: Method, batch: Batch) -> Tensor:
    """The human highlight first, then the other words, each in random order."""
    return 2.0 * batch.gold - 1 + random(model, batch) / 100


Explainer = Callable[[Method, Batch], Tensor]
CONTROLS: dict[str, Explainer] = {"random": random, "gold": gold}  # these ask the model nothing
EXPLAINERS = {"ig": integrated_gradients, "gxi": gradient_x_input, "loo": leave_one_out, **CONTROLS}


# REFER as printed, and UNIREX (Chan et al. 2022)
class PaperREFER(REFER):
    """Equations 5.1 to 5.6 with no remedy, and the authors' settings and one-sided estimator."""

    rest_trains_task = True
    defaults = {"smoothing": 0.0, "balance": 1.0, "unguided_lr": 1.0, "noise": 1.0, "target": 1.0}

    def __init__(self, encoder: Encoder, schema: Schema, settings: Settings) -> None:
        super().__init__(encoder, schema, settings)
        self.aimle = replace(self.aimle, row=torch.inf, first_beta=0.0, beta_step=1e-4, central=False, centre=False)


class UnirexDLM(REFER):
    """No gradient through top-k, so only the highlights teach the extractor."""

    rest_trains_task, fixed = True, {"estimator": "none", "noise": 0.0}


class UnirexSLM(UnirexDLM):
    """The extractor is a second head on the task model's encoder."""

    def __init__(self, encoder: Encoder, schema: Schema, settings: Settings) -> None:
        super().__init__(encoder, schema, settings)
        self.extractor.encoder = encoder


# The other baselines
class Baseline(Method):
    """A classifier, explained by gradient x input. --plausibility above 0 gives the paper's +P variant."""

    defaults = {"plausibility": 0.0}
    fixed = {"faithfulness": 0.0, "estimator": "none"}

    def __init__(self, encoder: Encoder, schema: Schema, settings: Settings) -> None:
        super().__init__(encoder, schema, settings)
        self.task = TaskModel(encoder, schema)

    def scores(self, batch: Batch) -> Tensor:
        return gradient_x_input(self, batch)

    def on_rationales(self, batch: Batch, scores: Tensor) -> Tensor:
        """The task model's logits on the top k% alone, for each k: (ks, B, C)."""
        return torch.stack([self.task(batch, top_k_percent(scores.detach(), batch.words, k)) for k in self.settings.k])

    def task_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        """Of logits (B, C), or the mean over (ks, B, C)."""
        return torch.stack([mean(self.ce(x, batch), batch) for x in logits.view(-1, *logits.shape[-2:])]).mean()

    def total(self, batch: Batch, scores: Tensor, task: Tensor, divergence: Tensor) -> dict[str, Tensor]:
        """divergence: (ks, B)."""
        a_p, divergence = self.settings.plausibility, mean(divergence.mean(0), batch)
        plaus = plausibility_loss(scores, batch, self.settings.balance) if a_p else torch.zeros_like(task)
        loss = task + AGREEMENT * divergence + a_p * plaus
        return {"loss": loss, "task": task, "divergence": divergence, "plaus": plaus}


def kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q), of logits (..., C)."""
    return (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)


class Plain(Baseline):
    """The classifier alone. With `--explainer ig` it is the paper's AA (IG)."""

    fixed = Baseline.fixed | {"plausibility": 0.0, "highlights": 1.0}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.task_loss(batch, self.task(batch))}


class Judge(Plain):
    """For audit.py: it sees only inputs cut at random, each by a share of its own, so no selection is news to it."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        keep = torch.rand(batch.words.shape) < torch.rand(len(batch.rows), 1).sqrt()  # 2/3 of the words, on average
        return {"loss": self.task_loss(batch, self.task(batch, send(keep.float(), self.settings.device)))}


class SGT(Baseline):
    """Saliency guided training (Ismail et al. 2021): predict the same from the words of highest attribution."""

    fixed = Baseline.fixed | {"compile": False}  # a compiled graph takes one backward pass, and this takes two

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        whole, scores = attribute(self.task, batch, trained=True, twice=bool(self.settings.plausibility))
        return self.total(batch, scores, self.task_loss(batch, whole), kl(whole, self.on_rationales(batch, scores)))


class FRESH(Baseline):
    """Jain et al. 2020: first train a ranker, then a classifier that only ever sees the top k%.

    The ranker is a classifier of whole inputs, with gradient x input; in +P, an extractor trained on highlights.
    """

    stages, reads_rationale = {"ranker": 1, "task": 1}, True

    def __init__(self, encoder: Encoder, schema: Schema, settings: Settings) -> None:
        super().__init__(encoder, schema, settings)
        encoder = copy.deepcopy(encoder)
        self.ranker: nn.Module = Extractor(encoder) if settings.plausibility else TaskModel(encoder, schema)

    def scores(self, batch: Batch) -> Tensor:
        self.ranker.eval()
        return attribute(self.ranker, batch)[1] if isinstance(self.ranker, TaskModel) else self.ranker(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if self.stage != "ranker":
            with torch.no_grad():
                scores = self.scores(batch)
            return {"loss": self.task_loss(batch, self.on_rationales(batch, scores))}
        if self.settings.plausibility:
            return {"loss": plausibility_loss(self.ranker(batch), batch, self.settings.balance)}
        return {"loss": self.task_loss(batch, self.ranker(batch))}


class A2R(Baseline):
    """Yu et al. 2021: the task model reads the top k%. The extractor learns from a second, which reads every
    token but weighs them by softmax(s), and the two are pulled to agree."""

    reads_rationale = True

    def __init__(self, encoder: Encoder, schema: Schema, settings: Settings) -> None:
        super().__init__(encoder, schema, settings)
        self.extractor, self.soft_encoder = Extractor(copy.deepcopy(encoder)), copy.deepcopy(encoder)
        self.soft_head = Head(encoder.config.width, self.task.head.out_features)

    def scores(self, batch: Batch) -> Tensor:
        return self.extractor(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        scores = self.extractor(batch)
        weights = batch.to_tokens(scores, fill=-torch.inf).softmax(1)  # (S, T)
        pooled = (weights[..., None] * self.soft_encoder(batch.ids, batch.types, batch.mask)).sum(1)  # (S, D)
        soft, hard = self.soft_head(pooled).view(len(scores), -1), self.on_rationales(batch, scores)
        middle = soft.log_softmax(-1).logaddexp(hard.log_softmax(-1))
        jensen_shannon = (kl(soft, middle) + kl(hard, middle)) / 2
        return self.total(batch, scores, self.task_loss(batch, soft) + self.task_loss(batch, hard), jensen_shannon)


METHODS: dict[str, type[Method]] = {
    "refer": REFER,
    "refer-paper": PaperREFER,
    "unirex-dlm": UnirexDLM,
    "unirex-slm": UnirexSLM,
    "sgt": SGT,
    "fresh": FRESH,
    "a2r": A2R,
    "plain": Plain,
    "judge": Judge,
    "pte": PtE,
    "etp": EtP,
}
