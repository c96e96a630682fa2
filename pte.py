"""Explanations in words, by a T5 (t5.py) trained on people's.

    PtE, predict then explain:   x --> writer --> label --> writer --> "A dog is an animal."
    EtP, explain then predict:   x --> writer --> "A dog is an animal." --> reader --> label

The reader is a second T5, trained first, on the explanations alone. It never sees x, so EtP's label
can rest on nothing but the sentence. For PtE it is a check: does the sentence argue for the label?

Camburu et al., "e-SNLI: Natural Language Inference with Natural Language Explanations", 2018.

Shapes: B examples, C classes, L output tokens.
"""

import copy
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batches import Batch, Row, Schema, collate, encode, within_budget
from formats import NO_LABEL, Example
from hardware import autocast, send
from method import Method, mean
from refer import delete
from settings import Settings
from t5 import END, T5, Memory
from tokenizer import FIRST, SECOND, Layout, Tokenizer

LABEL_WEIGHT = 0.6  # against the text's 0.4. Counted as one token among twenty, the label is drowned out
LONGEST = 64  # tokens of an explanation


class Prompter(Tokenizer):
    """T5 has no segment ids or separators: its inputs are named in words."""

    def layouts(self, example: Example, limit: int) -> list[Layout]:
        if len(example.texts) == 2:  # as T5 saw MNLI in its own training
            ids = [*self.ids("mnli hypothesis:"), SECOND, *self.ids("premise:"), FIRST]
        elif example.choices:
            after = ("choices: " if len(example.choices) > 1 else "query: ") + ", ".join(example.choices)
            ids = [*self.ids("question:"), FIRST, *self.ids(after)[: 2 * limit]]
        else:
            ids = [*self.ids("text:"), FIRST]
        return [[(i, 0) for i in (*ids, END)]]


class Labeller(nn.Module):
    """A T5 as a classifier. It scores each label's name as its output, so the answer is always a valid one."""

    def __init__(self, t5: T5, schema: Schema) -> None:
        super().__init__()
        self.t5, self.schema = t5, schema
        # Only as many tokens as tell the names apart: one, for entailment, neutral and contradiction.
        names = [[*schema.tokenizer.ids(label), END] for label in schema.labels]
        if len(set(map(tuple, names))) < len(names):  # written in a script that T5 lacks: their numbers stand in
            names = [[*schema.tokenizer.ids(str(i)), END] for i in range(len(names))]
        needed = next(n for n in count(1) if len({tuple(name[:n]) for name in names}) == len(names))
        self.names, self.starts = names, [name[:needed] for name in names]

    def candidates(self, example: Example, whole: bool = False) -> list[list[int]]:
        if len(example.choices) > 1:
            return [[*self.schema.tokenizer.ids(choice)[:LONGEST], END] for choice in example.choices]
        return self.names if whole else self.starts

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.t5.tokens(ids), self.t5.tokens.weight[0]

    def read(self, batch: Batch, keep: Tensor | None = None) -> Memory:
        batch = batch if keep is None else delete(batch, keep)
        return self.t5.encode(batch.ids, batch.mask)

    def rate(self, batch: Batch, memory: Memory) -> Tensor:
        """Logits (B, C): each candidate's log-likelihood."""
        candidates = [tokens for row in batch.rows for tokens in self.candidates(row.example)]  # B * C of them
        return self.t5.log_likelihood(memory, [[]] * len(candidates), candidates).view(len(batch.rows), -1)

    def forward(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        return self.rate(batch, self.read(batch, keep))


class Sentence(NamedTuple):
    text: str
    recovered: int  # the label that the reader takes from it
    gold_loss: float  # -log p of the first human explanation, and its length
    gold_tokens: int


class PtE(Method):
    defaults = {"encoder": "google-t5/t5-small", "lr": 3e-4, "epochs": 2, "layer_decay": 1.0, "dropout": 0.0}
    fixed = {"faithfulness": 0.0, "plausibility": 0.0, "estimator": "none", "highlights": 1.0, "compile": False}
    stages = {"reader": 0.2, "writer": 1}
    writes = True

    def __init__(self, t5: T5, schema: Schema, settings: Settings) -> None:
        super().__init__(t5, schema, settings)
        self.writer, self.reader = Labeller(t5, schema), Labeller(copy.deepcopy(t5), schema)

    @property
    def task(self) -> Any:
        return self.writer

    def prefix(self, example: Example, label: int) -> list[int]:
        """What the writer is made to say before an explanation: "entailment:"."""
        names = self.writer.candidates(example, whole=True)
        name = names[min(label, len(names) - 1)][:-1]  # less END. HANS's "non-entailment" takes the last name
        return [*name, self.schema.tokenizer.ids("a:")[-1]]  # a lone ":" would come with a space before it

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        # Of several people's explanations, a step takes each row's shortest, or middle, or longest: less padding.
        draw = float(torch.rand(())) if self.training else 0.0
        said = [sorted(row.example.explanations or [""], key=len) for row in batch.rows]
        texts = [versions[int(draw * len(versions))] for versions in said]
        if self.stage == "reader":
            explained = send([bool(text) for text in texts], self.settings.device)
            return {"loss": mean(self.ce(self.understand(batch, texts), batch) * explained, batch)}
        memory = self.writer.read(batch)
        task = mean(self.ce(self.writer.rate(batch, memory), batch), batch)
        losses, tokens = self.text_loss(batch, memory, texts)
        text = mean(losses / send(tokens, self.settings.device).clamp(min=1), batch)
        return {"loss": LABEL_WEIGHT * task + (1 - LABEL_WEIGHT) * text, "task": task, "text": text}

    def text_loss(self, batch: Batch, memory: Memory, texts: Sequence[str]) -> tuple[Tensor, list[int]]:
        """-log p of each text after the gold label, (B,), and its length in tokens. An empty text has 0."""
        prefixes = [self.prefix(row.example, row.example.label) for row in batch.rows]
        outputs = [[*self.schema.tokenizer.ids(text), END][:LONGEST] if text else [] for text in texts]
        return -self.writer.t5.log_likelihood(memory, prefixes, outputs), list(map(len, outputs))

    def write(self, batch: Batch, memory: Memory, labels: Sequence[int]) -> list[str]:
        prefixes = [self.prefix(row.example, label) for row, label in zip(batch.rows, labels, strict=True)]
        outputs = self.writer.t5.generate(memory, prefixes, LONGEST)
        return [self.schema.tokenizer.backend.decode(output).strip() for output in outputs]

    @torch.no_grad()
    def say(self, rows: Sequence[Row]) -> list[str]:
        """A sentence for each row's given label, whichever the writer would have chosen itself."""
        batches = (collate(part, self.settings.device) for part in within_budget(rows, self.settings.batch_tokens))
        with autocast(self.settings.device, self.settings.dtype):
            return [text for b in batches for text in self.write(b, self.writer.read(b), b.labels.tolist())]

    def understand(self, batch: Batch, texts: Sequence[str]) -> Tensor:
        """The reader's logits (B, C). In multiple choice it is told the choices, but never the question."""
        choices = (row.example.choices if self.schema.shape.choices > 1 else () for row in batch.rows)
        examples = (Example((text,), choices=options) for text, options in zip(texts, choices, strict=True))
        return self.reader(collate([encode(e, self.schema.tokenizer, 256) for e in examples], self.settings.device))

    def decide(self, batch: Batch, memory: Memory) -> tuple[Tensor, list[str], Tensor]:
        """The logits, the explanations, and the reader's logits on them."""
        logits = self.writer.rate(batch, memory)
        texts = self.write(batch, memory, logits.argmax(1).tolist())
        return logits, texts, self.understand(batch, texts)

    def answer(self, batch: Batch) -> tuple[Tensor, list[Sentence]]:
        memory = self.writer.read(batch)
        logits, texts, understood = self.decide(batch, memory)
        losses, tokens = self.text_loss(batch, memory, [(*row.example.explanations, "")[0] for row in batch.rows])
        return logits, list(map(Sentence, texts, understood.argmax(1).tolist(), losses.tolist(), tokens))


class EtP(PtE):
    """The writer is given no label. It still has PtE's label loss in training, which teaches its encoder the task."""

    defaults = PtE.defaults | {"lr": 4e-4, "epochs": 5, "dropout": 0.1}  # here the sentence must carry the label

    def task(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        return self.decide(batch, self.writer.read(batch, keep))[0]

    def prefix(self, example: Example, label: int) -> list[int]:
        return self.schema.tokenizer.ids("explanation:")

    def decide(self, batch: Batch, memory: Memory) -> tuple[Tensor, list[str], Tensor]:
        texts = self.write(batch, memory, [NO_LABEL] * len(batch.rows))
        logits = self.understand(batch, texts)
        return logits, texts, logits
