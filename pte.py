"""Explanations in words, by a T5 (t5.py) trained on people's.

    PtE, predict then explain:   x --> writer --> label --> writer --> "A dog is an animal."
    EtP, explain then predict:   x --> writer --> "A dog is an animal." --> reader --> label

The reader is a second T5, trained first, on the explanations alone. It never sees x, so EtP's label
can rest on nothing but the sentence. For PtE it is a check: does the sentence argue for the label?

Camburu et al., "e-SNLI: Natural Language Inference with Natural Language Explanations", 2018.

Shapes: B examples, C classes.
"""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from formats import NO_LABEL, Batch, Example, Row, Schema, collate, encode, within_budget
from formats.tokenizer import FIRST, SECOND, Layout, Tokenizer
from hardware import autocast, send
from method import Answer, Method, mean
from refer import delete
from t5 import END, T5, Memory, Sequences

LABEL_WEIGHT = 0.6  # against the text's 0.4. As one token among twenty, the label is drowned out
LONGEST = 64  # tokens of an explanation


class Sentence(NamedTuple):
    text: str
    recovered: int  # the label that the reader takes from it
    gold_loss: float  # -log p of the first human explanation, and its length
    gold_tokens: int


class PtE(Method):
    defaults = frozendict(
        encoder="google-t5/t5-small", lr=3e-4, epochs=2, layer_decay=1.0, dropout=0.0
    )
    fixed = frozendict(
        faithfulness=0.0,
        effect=0.0,
        plausibility=0.0,
        estimator="none",
        highlights=1.0,
        compile=False,
    )
    stages = frozendict(reader=0.2, writer=1)  # each one's share of --epochs
    writes = True
    can_say_why = True

    def build(self, t5: T5) -> None:
        self.tokenizer = Prompter(self.schema.tokenizer.source)
        self.schema = replace(self.schema, tokenizer=self.tokenizer)
        # Each is a T5 that can also classify: see `Labeller`, below.
        self.writer = Labeller(t5, self.schema)
        self.reader = Labeller(copy.deepcopy(t5), self.schema)

    @property
    def task(self) -> Any:
        return self.writer

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        # Of several people's explanations, a step takes each row's shortest, or each row's middle
        # one, or its longest. That leaves less padding than a draw for each row.
        draw = float(torch.rand(())) if self.training else 0.0
        texts = []
        for row in batch.rows:
            versions = sorted(row.example.explanations or [""], key=len)
            texts.append(versions[int(draw * len(versions))])

        if self.stage == "reader":
            explained = send([bool(text) for text in texts], self.settings.device)
            losses = self.ce(self.understand(batch, texts), batch)
            task = mean(losses * explained, batch)
            return {"loss": task, "task": task}

        memory = self.writer.read(batch)  # the encoded input, which label and text both come from
        task = mean(self.ce(self.writer.rate(batch, memory), batch), batch)
        losses, tokens = self.text_loss(batch, memory, texts)
        text = mean(losses / send(tokens, self.settings.device).clamp(min=1), batch)
        loss = LABEL_WEIGHT * task + (1 - LABEL_WEIGHT) * text
        return {"loss": loss, "task": task, "text": text}

    def text_loss(self, batch: Batch, memory: Memory, texts: list[str]) -> tuple[Tensor, list[int]]:
        """-log p of each text after the gold label, (B,), and its length. An empty text has 0."""
        prefixes = [self.prefix(row.example, row.example.label) for row in batch.rows]
        outputs = [[*self.tokenizer.ids(text), END][:LONGEST] if text else [] for text in texts]
        return -self.writer.t5.log_likelihood(memory, prefixes, outputs), list(map(len, outputs))

    def prefix(self, example: Example, label: int) -> list[int]:
        """What the writer is made to say before an explanation: "entailment:"."""
        names = self.writer.candidates(example, whole=True)
        name = names[min(label, len(names) - 1)]  # HANS's "non-entailment" takes the last name
        colon = self.tokenizer.ids("a:")[-1]  # a lone ":" would come with a space before it
        return [*name[:-1], colon]  # in place of END

    def decide(self, batch: Batch, memory: Memory) -> tuple[Tensor, list[str], Tensor]:
        """Predict, then explain. Returns the logits, the sentences, and the reader's logits."""
        logits = self.writer.rate(batch, memory)
        texts = self.write(batch, memory, logits.argmax(1).tolist())
        return logits, texts, self.understand(batch, texts)

    def write(self, batch: Batch, memory: Memory, labels: list[int]) -> list[str]:
        prefixes = list(map(self.prefix, (row.example for row in batch.rows), labels))
        outputs = self.writer.t5.generate(memory, prefixes, LONGEST)
        return [self.tokenizer.backend.decode(output).strip() for output in outputs]

    def understand(self, batch: Batch, texts: list[str]) -> Tensor:
        """The reader's logits (B, C). In multiple choice it sees the choices, not the question."""
        rows = []
        for row, text in zip(batch.rows, texts, strict=True):
            choices = row.example.choices if self.schema.shape.choices > 1 else ()
            rows.append(encode(Example((text,), choices=choices), self.tokenizer, 4 * LONGEST))
        return self.reader(collate(rows, self.settings.device))

    def answer(self, batch: Batch) -> Answer:
        memory = self.writer.read(batch)
        logits, texts, understood = self.decide(batch, memory)
        human = [next(iter(row.example.explanations), "") for row in batch.rows]
        losses, tokens = self.text_loss(batch, memory, human)
        recovered = understood.argmax(1).tolist()
        sentences = map(Sentence, texts, recovered, losses.tolist(), tokens)
        return Answer(logits, batch, sentences=list(sentences))

    @torch.no_grad()
    def say(self, rows: list[Row]) -> list[str]:
        """A sentence for each row's given label, whichever the writer would have chosen itself."""
        texts = []
        with autocast(self.settings.device, self.settings.dtype):
            for part in within_budget(rows, self.settings.batch_tokens):
                batch = collate(part, self.settings.device)
                texts += self.write(batch, self.writer.read(batch), batch.labels.tolist())
        return texts


class EtP(PtE):
    """The writer is given no label.

    It keeps PtE's label loss, which teaches its encoder the task.
    """

    # The sentence must carry the label, which takes longer to learn.
    defaults = PtE.defaults | frozendict(lr=4e-4, epochs=5, dropout=0.1)
    differentiable = False  # the label passes through a sentence
    can_say_why = False

    def decide(self, batch: Batch, memory: Memory) -> tuple[Tensor, list[str], Tensor]:
        """Explain, then predict."""
        texts = self.write(batch, memory, [NO_LABEL] * len(batch.rows))
        logits = self.understand(batch, texts)
        return logits, texts, logits

    def prefix(self, example: Example, label: int) -> list[int]:
        return self.tokenizer.ids("explanation:")

    def task(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        return self.decide(batch, self.writer.read(batch, keep))[0]


class Labeller(nn.Module):
    """A T5 as a classifier. It rates each label's name as its output, so it answers with one."""

    def __init__(self, t5: T5, schema: Schema) -> None:
        super().__init__()
        self.t5 = t5
        self.tokenizer = schema.tokenizer
        self.names = [[*self.tokenizer.ids(label), END] for label in schema.labels]
        if not distinct(self.names):  # they are in a script that T5 lacks, so numbers stand in
            self.names = [[*self.tokenizer.ids(str(i)), END] for i in range(len(self.names))]
        # Only as many tokens as tell the names apart: one, for e-SNLI's three.
        needed = 1
        while not distinct([name[:needed] for name in self.names]):
            needed += 1
        self.starts = [name[:needed] for name in self.names]

    def forward(self, batch: Batch, keep: Tensor | None = None) -> Tensor:
        return self.rate(batch, self.read(batch, keep))

    def read(self, batch: Batch, keep: Tensor | None = None) -> Memory:
        if keep is not None:
            batch = delete(batch, keep)
        return self.t5.encode(batch.ids, batch.mask)

    def rate(self, batch: Batch, memory: Memory) -> Tensor:
        """Logits (B, C): each candidate's log-likelihood."""
        candidates = [*self.candidates(row.example) for row in batch.rows]  # B * C of them
        no_prefixes: Sequences = [[]] * len(candidates)
        return self.t5.log_likelihood(memory, no_prefixes, candidates).view(len(batch.rows), -1)

    def candidates(self, example: Example, whole: bool = False) -> Sequences:
        if len(example.choices) > 1:
            return [[*self.tokenizer.ids(choice)[:LONGEST], END] for choice in example.choices]
        return self.names if whole else self.starts

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """As refer.TaskModel.embed."""
        return self.t5.tokens(ids), self.t5.tokens.weight[0]


def distinct(names: Sequences) -> bool:
    return len(set(map(tuple, names))) == len(names)


class Prompter(Tokenizer):
    """T5 has no segment ids or separators: its inputs are named in words."""

    def layouts(self, example: Example, limit: int) -> list[Layout]:
        if len(example.texts) == 2:  # as T5 saw MNLI in its own training
            ids = [*self.ids("mnli hypothesis:"), SECOND, *self.ids("premise:"), FIRST]
        elif example.choices:
            name = "choices: " if len(example.choices) > 1 else "query: "
            choices = self.ids(name + ", ".join(example.choices))
            ids = [*self.ids("question:"), FIRST, *choices[: 2 * limit]]
        else:
            ids = [*self.ids("text:"), FIRST]
        return [[(i, 0) for i in (*ids, END)]]
