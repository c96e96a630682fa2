"""Explain texts with a trained run: the label, and the words behind it.

python explain.py runs/esnli-small "A dog runs on the beach." "An animal is outside."
python explain.py runs/esnli-small --file pairs.csv --html pairs.html --csv explained.csv
python explain.py runs/esnli-small --say runs/esnli-small-pte "A dog runs." "A cat sleeps."
python explain.py path/to/your/classifier --explainer shap "A fine film."

From Python: Explainer("runs/esnli-small")("A dog runs on the beach.", "An animal is outside.")
"""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from numbers import Integral
from pathlib import Path
from typing import Any

lazy from tqdm import tqdm

from files import UserError, command, write_text
from scoring import flags
from settings import AUTO, FP32, Size, in_order
lazy import data
lazy import runs
lazy import scoring
lazy from formats import Example
lazy from formats.labels import from_dicts, key
lazy from formats.tables import from_texts
lazy from scoring import Explanation, Unread

CHUNK = 2048  # examples that are sorted by length together


class Explainer:
    """A run, loaded once. The arguments are explain.py's flags.

    It runs in float32, unlike training: bfloat16's rounding would let an example's top k% depend
    on the rest of its batch.
    """

    def __init__(
        self,
        run: str | Path,
        k: Size | Sequence[Size] | None = None,
        explainer: str | None = None,
        steps: int | None = None,
        say: str | Path | None = None,
        device: str = "auto",
        dtype: str = FP32,
        label: str | int | None = None,
    ) -> None:
        sizes: Any = k
        if isinstance(k, str) or not isinstance(k, Iterable):
            sizes = [] if k is None else [k]
        sizes = [int(size) if isinstance(size, Integral) else size for size in sizes]
        if not all(isinstance(size, int) or size == AUTO for size in sizes):
            raise UserError(f"k must be auto or a whole number of percent, or several, not {k!r}")
        self.run = runs.load(run, device, dtype, sizes, or_classifier=bool(explainer))
        self.sizes = in_order(sizes) or scoring.usual_sizes(self.run.model)
        self.label = label
        self.rules = self.run.rules()
        self.explainers = scoring.pick_explainers(self.run.model, explainer, steps)
        self.speaker: Any = runs.load(say, device, dtype) if say else None
        if self.speaker and not self.speaker.model.can_say_why:
            method = self.speaker.model.settings.method
            raise UserError(f"{say}: is a {method} run; --say needs one of --method pte")
        if self.speaker:
            self.speaker.require_labels(self.run.labels, say)

    def __call__(self, *texts: str, label: str | int | None = None) -> Explanation:
        """One text, a pair, or a question and then its choices. `label` is the class to explain."""
        return self.many([texts], label)[0]

    def many(self, inputs: Any, label: str | int | None = None) -> list[Explanation]:
        """Texts, or pairs of them, in batches. The results are in the same order.

        A DataFrame, a dict of columns or a list of dicts is read by its columns, as a file is.
        """
        if isinstance(inputs, str):
            raise UserError("`many` takes a list of texts, or of pairs, not one text")
        if hasattr(inputs, "columns"):
            inputs = {name: inputs[name] for name in inputs.columns}
        if isinstance(inputs, Mapping):
            if any(isinstance(cells, str) for cells in inputs.values()):
                raise UserError("`many` takes a list of records, not one record")
            inputs = [
                dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)
            ]
        inputs = list(inputs)

        if any(isinstance(item, Mapping) for item in inputs):
            examples = from_dicts(inputs, self.run.labels, self.rules)
        else:
            examples = list(map(self.example, inputs))
        for i, example in enumerate(examples):
            if example.is_empty:
                raise UserError(f"the input, item {i}: is not a text with a word in it")
        return list(self.stream(examples, label=label))

    def example(self, item: Any) -> Example:
        """From a text or several. Whatever is not a text, such as None, counts as an empty one."""
        several = isinstance(item, Iterable) and not isinstance(item, str)
        texts = [text if isinstance(text, str) else "" for text in (item if several else [item])]
        if self.run.model.schema.shape.choices and all(map(str.strip, texts)):
            return from_texts(texts[:1], self.rules, choices=tuple(texts[1:]))
        return from_texts(texts, self.rules)

    def number(self, label: str | int | None) -> int | None:
        """Of the class that was asked for, here or when the run was loaded."""
        label = self.label if label is None else label
        if label is None:
            return None
        names = list(map(key, self.run.labels))
        if key(str(label)) not in names:
            raise UserError(f"label {label!r} is none of {', '.join(self.run.labels)[:200]}")
        if not self.explainers:
            raise UserError("this run ranks no words, so --label needs an --explainer")
        return names.index(key(str(label)))

    def stream(
        self, examples: list[Example], source: str = "the input", label: str | int | None = None
    ) -> Iterator[Explanation]:
        number = self.number(label)
        for name, explainer in self.explainers.items():
            if explainer.needs_highlights and not all(example.highlight for example in examples):
                raise UserError(
                    f"{source}: --explainer {name} needs *marked* words in each row of a table"
                )
        model = self.run.model
        rows = self.run.encode(examples, source)
        with tqdm(
            None, "explaining", len(rows), unit="row", disable=len(rows) < 2, delay=0.5
        ) as bar:
            for chunk in batched(rows, CHUNK):
                checked = self.sizes[-1:]
                predictions = scoring.predict(
                    model, chunk, self.explainers, checked, bar.update, number
                )
                results = [Explanation(p, self.run.labels, self.sizes, number) for p in predictions]
                if self.speaker:
                    told = [
                        replace(p.row.example, label=self.run.labels.index(result.explained))
                        for p, result in zip(predictions, results, strict=True)
                    ]
                    asked = self.speaker.encode(told, f"{source}, for --say")
                    sentences = self.speaker.model.say(asked)
                    for result, sentence in zip(results, sentences, strict=True):
                        result.sentence = sentence
                bar.clear()
                yield from results


def explain_file(explainer: Explainer, args: Namespace) -> Iterator[Explanation | Unread]:
    """One result for each row, in order."""
    run = explainer.run
    data_dir = args.data_dir or run.model.settings.data_dir
    examples = data.load_test(args.file, run.labels, data_dir, False, run.rules(vars(args)))
    examples = data.sample(examples, args.eval_size, 0)
    results = explainer.stream([e for e in examples if not e.is_empty], args.file)
    for example in examples:
        yield Unread(example.ids[0]) if example.is_empty else next(results)
    yield from results  # there are no more, but this ends the progress bar


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.shared_parser(__doc__, FP32)
    add = parser.add_argument
    add("texts", nargs="*", help="one text, a pair, or a question and then its choices")
    add("--file", help="explain a file's rows, or the test rows of a data set or folder")
    add("--json", action="store_true", help="print one JSON record a line")
    add("--csv", type=Path, help="also write a table: id, text, prediction, probability, rationale")
    add("--label", help="explain this class, whichever is predicted")
    add("--say", type=Path, metavar="PTE_RUN", help="add a sentence for the label, by this run")
    args = flags.parse(parser, argv)

    with command():
        if bool(args.texts) == bool(args.file):
            raise UserError("give either the texts to explain, each in quotes, or --file")
        flags.check(args)
        explainer = Explainer(
            args.run,
            args.k,
            args.explainer,
            args.steps,
            args.say,
            args.device,
            args.dtype,
            args.label,
        )
        results = explain_file(explainer, args) if args.file else [explainer(*args.texts)]

        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        kept = []  # only for a page or a table, since a file may be large
        for i, result in enumerate(results):
            if i and not args.json:
                print()
            print(json.dumps(result.as_dict()) if args.json else result.text(colour))
            if args.html or args.csv:
                kept.append(result)
        if args.html:
            write_text(args.html, scoring.page(Path(args.file or args.run).name, kept))
        if args.csv:
            write_text(args.csv, scoring.as_csv(kept, args.label is not None))


if __name__ == "__main__":
    main()
