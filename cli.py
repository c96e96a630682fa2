"""The flags that explain.py and score.py share."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import runs
from baselines import EXPLAINERS, IG_STEPS
from files import UserError
from settings import BF16, FP32


def parser(description: str | None, dtype: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a folder that train.py wrote")
    parser.add_argument("--k", type=int, action="append", help="one or more percentages of words (default: the run's)")
    parser.add_argument("--explainer", choices=list(EXPLAINERS), help="in place of the run's own ranking")
    parser.add_argument("--steps", type=int, help=f"of --explainer ig (default: {IG_STEPS})")
    parser.add_argument("--eval-size", type=int, help="use a seeded sample of at most this many rows")
    parser.add_argument("--data-dir", help="where data is kept (default: $REFER_DATA, else ~/.cache/nanorefer)")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps")
    parser.add_argument("--dtype", default=dtype, choices=["auto", BF16, FP32], help=f"default: {dtype}")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    # `--k 10 50 "a text"`: argparse would take the text for a third k, so each number gets a --k of its own.
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        further = words[-2:-1] == ["--k"] and re.fullmatch(r"-?[\d.]+", word)
        words += ["--k", word] if further else word.split("=", 1) if word.startswith("--k=") else [word]
    args = parser.parse_intermixed_args(words)
    if args.steps is not None and args.explainer != "ig":
        raise UserError("--steps is for --explainer ig")
    args.steps = IG_STEPS if args.steps is None else args.steps
    if args.eval_size is not None and args.eval_size < 1:
        raise UserError(f"--eval-size must be at least 1, not {args.eval_size}")
    return args


def check_outputs(outputs: Sequence[Path | None], run: Path, source: str | None) -> None:
    """Before the work is done: each output has a folder, and takes the place of nothing that is read."""
    taken = {(run / name).resolve() for name in runs.FILES} | {Path(source or run).resolve()}
    taken |= {p.resolve() for p in Path(source or run).glob("*") if re.match("train|val|dev|test|docs", p.name.lower())}
    for path in filter(None, outputs):
        if path.resolve() in taken or (path.exists() and not path.is_file()):
            raise UserError(f"{path} is an input, another output, or no plain file; choose another name")
        taken.add(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)
