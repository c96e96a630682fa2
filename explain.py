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
from pathlib import Path
from typing import Any

from tqdm import tqdm

import cli
import data
import runs
from baselines import IG_STEPS
from explanation import Explanation, page
from files import UserError, command, write_text
from formats import Example
from scoring import pick_explainers, predict
from settings import FP32

CHUNK = 2048  # examples that are sorted by length together


class Explainer:
    """A run, loaded once. The arguments are explain.py's flags.

    In float32, unlike training: bfloat16's rounding would let an example's top k% depend on the rest of its batch.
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
        if self.speaker and self.speaker.model.settings.method != "pte":
            raise UserError(f"{say}: is a {self.speaker.model.settings.method} run; --say needs one of --method pte")
        if self.speaker and self.speaker.labels != self.run.labels:
            raise UserError(f"{say}: has the labels {', '.join(self.speaker.labels)}, not {', '.join(self.run.labels)}")

    def __call__(self, *texts: str) -> Explanation:
        """One text, a pair, or a question and then its choices."""
        return self.many([texts])[0]

    def many(self, inputs: Iterable[str | Sequence[str]]) -> list[Explanation]:
        """Texts, or pairs of them, in batches. The results are in the same order."""
        if isinstance(inputs, str):
            raise UserError("`many` takes a list of texts, or of pairs, not one text")
        return list(self.stream([self.example([texts] if isinstance(texts, str) else [*texts]) for texts in inputs]))

    def example(self, texts: Sequence[str]) -> Example:
        if bad := [text for text in texts if not isinstance(text, str) or not text.strip()]:
            raise UserError(f"the input: {bad[0]!r} is not a text with a word in it"[:200])
        split = 1 if self.run.model.schema.shape.choices else len(texts)
        return Example(tuple(texts[:split]), choices=tuple(texts[split:]))

    def stream(self, examples: Sequence[Example], source: str = "the input") -> Iterator[Explanation]:
        if "gold" in self.explainers and not all(example.highlight for example in examples):
            raise UserError(f"{source}: --explainer gold needs *marked* words in every row")
        model, rows = self.run.model, self.run.encode(examples, source)
        with tqdm(None, "explaining", len(rows), unit="row", disable=len(rows) < 2, delay=0.5) as bar:
            for start in range(0, len(rows), CHUNK):
                predictions = predict(model, rows[start : start + CHUNK], self.explainers, done=bar.update)
                results = [Explanation(p, self.run.labels, model.settings.k) for p in predictions]
                if self.speaker:
                    told = [replace(p.row.example, label=int(p.probabilities.argmax())) for p in predictions]
                    sentences = self.speaker.model.say(self.speaker.encode(told, f"{source}, for --say"))
                    for result, sentence in zip(results, sentences, strict=True):
                        result.sentence = sentence
                bar.clear()
                yield from results


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.parser(__doc__, FP32)
    parser.add_argument("texts", nargs="*", help="one text, a pair, or a question and then its choices")
    parser.add_argument("--file", help="explain a file's rows, or the test rows of a data set or folder")
    parser.add_argument("--json", action="store_true", help="print one JSON record a line")
    parser.add_argument("--html", type=Path, help="also write a page")
    parser.add_argument("--say", type=Path, metavar="PTE_RUN", help="add a sentence for the label, by this run")
    with command():
        args = cli.parse(parser, argv)
        if bool(args.texts) == bool(args.file):
            raise UserError("give either the texts to explain, each in quotes, or --file")
        cli.check_outputs([args.html], args.run, args.file)
        explainer = Explainer(args.run, args.k, args.explainer, args.steps, args.say, args.device, args.dtype)
        if args.file:
            examples = data.load_test(args.file, explainer.run.labels, args.data_dir, labelled=False)
        else:
            examples = [explainer.example(args.texts)]
        colour, kept = sys.stdout.isatty() and not os.environ.get("NO_COLOR"), []
        examples = data.sample(examples, args.eval_size, 0)
        for i, result in enumerate(explainer.stream(examples, args.file or "the input")):
            print(json.dumps(result.as_dict()) if args.json else "\n" * bool(i) + result.text(colour))
            kept += [result] if args.html else []
        if args.html:
            write_text(args.html, page(Path(args.file or args.run).name, kept))


if __name__ == "__main__":
    main()
