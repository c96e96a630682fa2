"""Score a trained run on any data that it can read.

python score.py runs/esnli-small --dataset hans
python score.py runs/esnli-small --dataset my_pairs.csv --k 10 50 --out figures.json
python score.py runs/esnli-small --explainer ig --eval-size 500
python score.py runs/esnli-small --audit --eval-size 2000
"""

import json
import sys
import zlib
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from files import UserError, command, notice, write_json, write_text
from scoring import flags
lazy import data
lazy import runs
lazy import scoring
lazy import train
lazy from formats import Example
lazy from scoring import audit, report

# Runs that have these settings in common share a judge. A T5's encoder and schedule would not do.
SHARED = "dataset preset encoder train_size max_length max_steps epochs batch_size lr".split()
SHARED_BY_T5 = "dataset preset train_size max_steps".split()


def find_judge(run: runs.Run, run_folder: Path, data_dir: str | None) -> runs.Run:
    """Load the audit's judge, after training it if it is not there."""
    ours = run.model.settings
    given = {name: getattr(ours, name) for name in (SHARED_BY_T5 if run.model.writes else SHARED)}
    given["seed"] = ours.seed if Path(ours.dataset).is_absolute() else 0  # it splits a user's file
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


def test_examples(run: runs.Run, name: str | None, data_dir: str | None) -> list[Example]:
    settings = run.model.settings
    if name and Path(name).is_file() and str(Path(name).resolve()) == settings.dataset:
        notice(
            f"{name}: the run was trained on most of these rows; leave out --dataset for the others"
        )
    if name or settings.dataset in data.DATASETS:
        return data.load_test(name or settings.dataset, run.labels, data_dir)
    dataset = data.load_dataset(settings.dataset, data_dir, settings.seed)  # split as in training
    return data.relabel(dataset, run.labels)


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
        name = args.dataset or runs.describe(args.run)[0].dataset
        flags.check(args, [args.out, args.eraser], name)
        run = runs.load(args.run, args.device, args.dtype, args.k)
        settings = run.model.settings
        explainers = scoring.pick_explainers(run.model, args.explainer, args.steps)
        if not explainers and (args.eraser or args.audit):
            raise UserError(
                f"{args.run}: a {settings.method} run ranks no words; add an --explainer"
            )

        data_dir = args.data_dir or settings.data_dir
        examples = test_examples(run, args.dataset, data_dir)
        if any(explainer.needs_highlights for explainer in explainers.values()):
            examples = [example for example in examples if example.highlight]
            if not examples:
                raise UserError(
                    f"{name}: --explainer {args.explainer} needs rows with *marked* words"
                )
            notice(f"{name}: using the {len(examples):,} rows that have a highlight")
        rows = run.encode(data.sample(examples, args.eval_size, 0), name)
        judge = find_judge(run, args.run, data_dir) if args.audit else None

        predictions = scoring.test(run.model, rows, explainers)
        figures = scoring.score(run.model, predictions)
        title = "toy (synthetic)" if name == "toy" else Path(name).name
        print(scoring.table(title, args.explainer or settings.method, figures, settings.k))
        if judge:
            figures["audit"] = audit.audit(run, judge, predictions)
            print("\n" + audit.table(figures["audit"]))
        if args.out:
            write_json(args.out, figures)
        if args.eraser:
            lines = [
                json.dumps(report.eraser_record(prediction, i, run.labels, max(settings.k))) + "\n"
                for i, prediction in enumerate(predictions)
            ]
            write_text(args.eraser, "".join(lines))


if __name__ == "__main__":
    main()
