"""Score a trained run on any data that it can read.

python score.py runs/esnli-small --dataset hans
python score.py runs/esnli-small --dataset my_pairs.csv --k 10 50 --out figures.json
python score.py runs/esnli-small --explainer ig --eval-size 500
python score.py runs/esnli-small --audit --eval-size 2000
"""

import json
import sys
import zlib
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from files import UserError, command, notice, write_json, write_text
from scoring import flags
from settings import COLUMNS, in_order
lazy import data
lazy import runs
lazy import scoring
lazy import train
lazy from formats import Example
lazy from formats.splits import count_overlap, without
lazy from scoring import audit, report

# Runs that have these settings in common share a judge. A T5's encoder and schedule would not do.
SHARED = "dataset preset encoder train_size max_length max_steps epochs batch_size lr".split()
SHARED_BY_T5 = "dataset preset train_size max_steps".split()


def find_judge(run: runs.Run, run_folder: Path, data_dir: str | None) -> runs.Run:
    """Load the audit's judge, after training it if it is not there."""
    ours = run.model.settings
    given = {name: getattr(ours, name) for name in (SHARED_BY_T5 if run.model.writes else SHARED)}
    given["seed"] = ours.seed if ours.old_labels and Path(ours.dataset).is_absolute() else 0
    # It must split a user's file as the run did.
    if Path(ours.dataset).is_absolute():
        given |= {name: getattr(ours, name) for name in (*COLUMNS, "old_labels")}
    folder = run_folder.resolve().parent / f"judge-{zlib.crc32(json.dumps(given).encode()):08x}"
    if not runs.finished(folder):
        notice(f"training the judge, once, in {folder}")
        given.update(method="judge", eval_size=1000)
        given.update(device=ours.device, dtype=ours.dtype, data_dir=data_dir)
        with redirect_stdout(sys.stderr):
            train.train(runs.settings_for(folder, True, given), folder, resume=True)
    judge = runs.load(folder, ours.device, ours.dtype)
    judge.require_labels(run.labels, folder)
    return judge


def test_examples(run: runs.Run, args: Namespace) -> list[Example]:
    """Those of --dataset, or else the run's own. None is a row that it learnt from."""
    settings = run.model.settings
    name = args.dataset or settings.dataset
    rules = run.rules(vars(args))
    trained = runs.seen(args.run, "train")
    if name in data.DATASETS:
        examples = data.load_test(name, run.labels, args.data_dir, rules=rules)
        count_overlap(examples, trained, name)
        return examples

    if args.dataset:
        examples = data.load_test(name, run.labels, rules=rules)
        if rules.old and Path(name).is_file() and str(Path(name).resolve()) == settings.dataset:
            notice(f"{name}: the run was trained on most of these rows; leave out --dataset")
    else:  # split as in training. If the file has changed since, other rows may come out
        examples = data.relabel(data.load_dataset(name, rules=rules), run.labels)
        trained |= runs.seen(args.run, "val")
    return without(examples, trained, name)


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags.shared_parser(__doc__, "auto")
    add = parser.add_argument
    add(
        "--dataset", help="a file, or the test rows of a folder or a named set (default: the run's)"
    )
    add("--out", type=Path, help="write the figures as JSON")
    add("--eraser", type=Path, help="write the predictions in ERASER's results format")
    add("--audit", action="store_true", help="check the rationales against controls and a judge")
    args = flags.parse(parser, argv)

    with command():
        flags.check(args)
        if args.explainer and not args.dataset and not runs.is_run(args.run):
            raise UserError(f"{args.run} is not a run; to score a classifier, add a --dataset")
        run = runs.load(args.run, args.device, args.dtype, args.k, bool(args.explainer))
        settings = run.model.settings
        name = args.dataset or settings.dataset
        if args.audit and settings.classifier:
            raise UserError("--audit is for a classifier that was trained beside its extractor")
        explainers = scoring.pick_explainers(run.model, args.explainer, args.steps)
        if not explainers and (args.eraser or args.audit):
            raise UserError(
                f"{args.run}: a {settings.method} run ranks no words; add an --explainer"
            )

        args.data_dir = args.data_dir or settings.data_dir
        examples = test_examples(run, args)
        if any(explainer.needs_highlights for explainer in explainers.values()):
            examples = [example for example in examples if example.highlight]
            if not examples:
                raise UserError(
                    f"{name}: --explainer {args.explainer} needs rows with *marked* words"
                )
            notice(f"{name}: using the {len(examples):,} rows that have a highlight")
        rows = run.encode(data.sample(examples, args.eval_size, 0), name)
        judge = find_judge(run, args.run, args.data_dir) if args.audit else None

        predictions = scoring.test(run.model, rows, explainers)
        figures = scoring.score(run.model, predictions, name)
        title = "toy (synthetic)" if name == "toy" else Path(name).name
        print(scoring.table(title, args.explainer or settings.method, figures, settings.k))
        if judge:
            figures["audit"] = audit.audit(run, judge, predictions)
            print("\n" + audit.table(figures["audit"]))
        if args.out:
            write_json(args.out, figures)
        if args.html:
            sizes = in_order(args.k or scoring.usual_sizes(run.model))
            heading = f"{args.explainer or settings.method} on {title}"
            write_text(args.html, scoring.study_page(heading, predictions, run.model, sizes))
        if args.eraser:
            size = in_order(args.k or settings.k)[-1]
            lines = [
                json.dumps(report.eraser_record(prediction, i, run.labels, size)) + "\n"
                for i, prediction in enumerate(predictions)
            ]
            write_text(args.eraser, "".join(lines))


if __name__ == "__main__":
    main()
