"""Explain texts with a trained run: the label, and the words behind it.

python explain.py runs/esnli-small "A dog runs on the beach." "An animal is outside."
python explain.py runs/esnli-small --file pairs.csv --html pairs.html
python explain.py runs/esnli-small --say runs/esnli-small-pte "A dog runs." "A cat sleeps."

From Python: Explainer("runs/esnli-small")("A dog runs on the beach.", "An animal is outside.")
"""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

lazy from tqdm import tqdm

from files import UserError, command, write_text
from scoring import flags
from settings import FP32, IG_STEPS
lazy import data
lazy import runs
lazy from formats import Example
lazy from scoring import Explanation, page, pick_explainers, predict

CHUNK = 2048  # examples that are sorted by length together


class Explainer:
    """A run, loaded once. The arguments are explain.py's flags.

    It runs in float32, unlike training: bfloat16's rounding would let an example's top k% depend
    on the rest of its batch.
    """

    def __init__(
        self,
        run: str | Path,
        k: int | Sequence[int] | None = None,
        explainer: str | None = None,
        steps: int = IG_STEPS,
        say: str | Path | None = None,
        device: str = "auto",
        dtype: str = FP32,
    ) -> None:
        self.run = runs.load(run, device, dtype, [k] if isinstance(k, int) else k)
        self.explainers = pick_explainers(self.run.model, explainer, steps)
        self.speaker: Any = runs.load(say, device, dtype) if say else None
        if self.speaker and not self.speaker.model.can_say_why:
            method = self.speaker.model.settings.method
            raise UserError(f"{say}: is a {method} run; --say needs one of --method pte")
        if self.speaker:
            self.speaker.require_labels(self.run.labels, say)

    def __call__(self, *texts: str) -> Explanation:
        """One text, a pair, or a question and then its choices."""
        return self.many([texts])[0]

    def many(self, inputs: Iterable[str | Sequence[str]]) -> list[Explanation]:
        """Texts, or pairs of them, in batches. The results are in the same order."""
        if isinstance(inputs, str):
            raise UserError("`many` takes a list of texts, or of pairs, not one text")
        return list(self.stream(list(map(self.example, inputs))))

    def example(self, texts: str | Sequence[str]) -> Example:
        texts = (texts,) if isinstance(texts, str) else tuple(texts)
        for text in texts:
            if not isinstance(text, str) or not text.strip():
                raise UserError(f"the input: {text!r:.150} is not a text with a word in it")
        if self.run.model.schema.shape.choices:
            return Example(texts[:1], choices=texts[1:])
        return Example(texts)

    def stream(self, examples: list[Example], source: str = "the input") -> Iterator[Explanation]:
        for name, explainer in self.explainers.items():
            if explainer.needs_highlights and not all(example.highlight for example in examples):
                raise UserError(f"{source}: --explainer {name} needs *marked* words in every row")
        model = self.run.model
        rows = self.run.encode(examples, source)
        with tqdm(
            None, "explaining", len(rows), unit="row", disable=len(rows) < 2, delay=0.5
        ) as bar:
            for chunk in batched(rows, CHUNK):
                predictions = predict(model, chunk, self.explainers, done=bar.update)
                results = [Explanation(p, self.run.labels, model.settings.k) for p in predictions]
                if self.speaker:
                    told = [replace(p.row.example, label=p.label) for p in predictions]
                    asked = self.speaker.encode(told, f"{source}, for --say")
                    sentences = self.speaker.model.say(asked)
                    for result, sentence in zip(results, sentences, strict=True):
                        result.sentence = sentence
                bar.clear()
                yield from results


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.shared_parser(__doc__, FP32)
    add = parser.add_argument
    add("texts", nargs="*", help="one text, a pair, or a question and then its choices")
    add("--file", help="explain a file's rows, or the test rows of a data set or folder")
    add("--json", action="store_true", help="print one JSON record a line")
    add("--html", type=Path, help="also write a page")
    add("--say", type=Path, metavar="PTE_RUN", help="add a sentence for the label, by this run")
    args = flags.parse(parser, argv)

    with command():
        if bool(args.texts) == bool(args.file):
            raise UserError("give either the texts to explain, each in quotes, or --file")
        flags.check(args, [args.html], args.file)
        explainer = Explainer(
            args.run, args.k, args.explainer, args.steps, args.say, args.device, args.dtype
        )
        if args.file:
            examples = data.load_test(
                args.file, explainer.run.labels, args.data_dir, labelled=False
            )
            examples = data.sample(examples, args.eval_size, 0)
        else:
            examples = [explainer.example(args.texts)]

        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        kept = []  # only for a page, since a file may be large
        for i, result in enumerate(explainer.stream(examples, args.file or "the input")):
            if i and not args.json:
                print()
            print(json.dumps(result.as_dict()) if args.json else result.text(colour))
            if args.html:
                kept.append(result)
        if args.html:
            write_text(args.html, page(Path(args.file or args.run).name, kept))


if __name__ == "__main__":
    main()
