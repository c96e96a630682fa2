"""The flags that explain.py and score.py share."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from files import UserError
from settings import DTYPES, IG_STEPS, make_parser
lazy import runs


def shared_parser(description: str | None, dtype: str) -> ArgumentParser:
    parser = make_parser(description)
    add = parser.add_argument
    add("run", type=Path, help="a folder that train.py wrote")
    add("--k", type=int, action="append", help="percentages of the words (default: the run's)")
    add("--explainer", help="ig, gxi, loo, random or gold, in place of the run's own ranking")
    add("--steps", type=int, help=f"of --explainer ig (default: {IG_STEPS})")
    add("--eval-size", type=int, help="use a seeded sample of at most this many rows")
    add("--data-dir", help="where data is kept: $REFER_DATA or ~/.cache/nanorefer")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps")
    add("--dtype", default=dtype, choices=DTYPES, help=f"default: {dtype}")
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> Namespace:
    # In `--k 10 50 "a text"` argparse would take the text for a third k, so each gets its own --k.
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        if words[-2:-1] == ["--k"] and re.fullmatch(r"-?[\d.]+", word):
            words.append("--k")
        words += word.split("=", 1) if word.startswith("--k=") else [word]
    return parser.parse_intermixed_args(words)


def check(args: Namespace, outputs: Sequence[Path | None], source: str | None) -> None:
    """Before the work is done: the flags make sense, and no output replaces what is read."""
    if args.steps is None:
        args.steps = IG_STEPS
    elif args.explainer != "ig":
        raise UserError("--steps is for --explainer ig")
    if args.eval_size is not None and args.eval_size < 1:
        raise UserError(f"--eval-size must be at least 1, not {args.eval_size}")

    read = Path(source or args.run)
    inputs = [read, *(args.run / name for name in runs.FILES)]
    inputs += [p for p in read.glob("*") if re.match("train|val|dev|test|docs", p.name.lower())]
    taken = set(map(Path.resolve, inputs))
    for path in filter(None, outputs):
        if path.resolve() in taken or (path.exists() and not path.is_file()):
            raise UserError(
                f"{path} is an input, another output, or no plain file; choose another name"
            )
        taken.add(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)
