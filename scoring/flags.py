"""The flags that explain.py and score.py share."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from files import UserError
from settings import AUTO, COLUMNS, CUTS, DTYPES, IG_STEPS, Size, add_flag, make_parser
lazy import runs
lazy from baselines import EXPLAINERS

OUTPUTS = frozendict(  # how the file of each flag begins
    html=rb'<!doctype html>\n<html lang="en"><meta charset',
    csv=rb"\xef\xbb\xbfid,text,(text_pair,)?prediction,probability,rationale(,explained)?\r\n",
    out=rb'{\n  "rows": ',
    eraser=rb'{"annotation_id": .*"soft_rationale_predictions"',
)


def size(text: str) -> Size:
    return text if text == AUTO else int(text)


def shared_parser(description: str | None, dtype: str) -> ArgumentParser:
    parser = make_parser(description)
    add = parser.add_argument
    add("run", type=Path, help="a folder that train.py wrote, or with --explainer, a classifier")
    add("--k", type=size, action="append", help="percentages of the words, or auto")
    add(
        "--explainer",
        help="ig, gxi, gate, loo, lime, shap, random or gold; not the run's own",
    )
    add("--steps", type=int, help=f"of ig (default: {IG_STEPS}), or of lime or shap ({CUTS})")
    add("--html", type=Path, help="also write a page")
    add("--eval-size", type=int, help="use a seeded sample of at most this many rows")
    add("--data-dir", help="where data is kept: $REFER_DATA or ~/.cache/nanorefer")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps")
    add("--dtype", default=dtype, choices=DTYPES, help=f"default: {dtype}")
    for name in COLUMNS:
        add_flag(parser, name)
    return parser


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> Namespace:
    # In `--k 10 50 "a text"` argparse would take the text for a third k, so each gets its own --k.
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        if words[-2:-1] == ["--k"] and re.fullmatch(r"-?[\d.]+|auto", word):
            words.append("--k")
        words += word.split("=", 1) if word.startswith("--k=") else [word]
    return parser.parse_intermixed_args(words)


def check(args: Namespace) -> None:
    if args.steps is not None and not getattr(EXPLAINERS.get(args.explainer), "has_steps", False):
        raise UserError("--steps is for --explainer ig, lime or shap")
    if args.eval_size is not None and args.eval_size < 1:
        raise UserError(f"--eval-size must be at least 1, not {args.eval_size}")

    # Before the work is done: an output may replace only an earlier one of its kind.
    source = getattr(args, "file", None)
    taken = {Path(source).expanduser().resolve()} if source else set()
    for flag, beginning in OUTPUTS.items():
        if not getattr(args, flag, None):
            continue
        path = getattr(args, flag).expanduser()
        setattr(args, flag, path)
        refused = path.resolve() in taken
        refused |= path.name in runs.FILES and path.with_name(runs.SETTINGS).exists()
        if path.is_file():
            with path.open("rb") as file:
                refused |= not re.match(beginning + rb"|\Z", file.read(2**24))
        elif path.exists():
            refused = True
        if refused:
            raise UserError(
                f"{path} is an input, another output, or a file that --{flag} did not write; "
                "choose another name"
            )
        taken.add(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)
