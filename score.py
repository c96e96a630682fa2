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

import audit
import cli
import data
import report
import runs
import scoring
import train
from files import UserError, command, notice, write_json, write_text

SHARED = ("dataset", "preset", "encoder", "train_size", "max_length", "max_steps", "epochs", "batch_size", "lr")


def find_judge(run: runs.Run, run_folder: Path, data_dir: str | None) -> runs.Run:
    """Load the audit's judge, after training it if it is not there. Runs with the same `SHARED` share one."""
    ours = run.model.settings
    given = {name: getattr(ours, name) for name in SHARED}
    if run.model.writes:
        given = {name: given[name] for name in ("dataset", "preset", "train_size", "max_steps")}
    given["seed"] = ours.seed if Path(ours.dataset).is_absolute() else 0  # it splits a user's file
    folder = run_folder.resolve().parent / f"judge-{zlib.crc32(json.dumps(given).encode()):08x}"
    if not (folder / runs.METRICS).exists():
        notice(f"training the judge, once, in {folder}")
        here = {"method": "judge", "device": ours.device, "dtype": ours.dtype, "data_dir": data_dir}
        with redirect_stdout(sys.stderr):
            train.train(runs.settings_for(folder, True, given | here | {"eval_size": 1000}), folder, resume=True)
    judge = runs.load(folder, ours.device, ours.dtype)
    if judge.labels != run.labels:
        raise UserError(f"{folder}: the judge has the labels {', '.join(judge.labels)}, not {', '.join(run.labels)}")
    return judge


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.parser(__doc__, "auto")
    parser.add_argument("--dataset", help="a file, or the test rows of a folder or a named set (default: the run's)")
    parser.add_argument("--out", type=Path, help="write the figures as JSON")
    parser.add_argument("--eraser", type=Path, help="write the predictions in ERASER's results format")
    parser.add_argument("--audit", action="store_true", help="check the rationales against controls and a judge")
    with command():
        args = cli.parse(parser, argv)
        cli.check_outputs([args.out, args.eraser], args.run, args.dataset or runs.describe(args.run)[0].dataset)
        run = runs.load(args.run, args.device, args.dtype, args.k)
        settings, explainers = run.model.settings, scoring.pick_explainers(run.model, args.explainer, args.steps)
        if not explainers and (args.eraser or args.audit):
            raise UserError(f"{args.run}: a {settings.method} run ranks no words; add an --explainer")

        name, data_dir = args.dataset or settings.dataset, args.data_dir or settings.data_dir
        if args.dataset or name in data.DATASETS:
            examples = data.load_test(name, run.labels, data_dir)
            if Path(name).is_file() and str(Path(name).resolve()) == settings.dataset:
                notice(f"{name}: the run was trained on most of these rows; leave out --dataset for the others")
        else:  # split again as in training
            examples = data.relabel(data.load_dataset(name, data_dir, settings.seed), run.labels)
        if args.explainer == "gold":
            examples = [example for example in examples if example.highlight]
            if not examples:
                raise UserError(f"{name}: --explainer gold needs rows with *marked* words")
            notice(f"{name}: using the {len(examples):,} rows that have a highlight")
        rows = run.encode(data.sample(examples, args.eval_size, 0), name)
        judge = find_judge(run, args.run, data_dir) if args.audit else None

        predictions = scoring.test(run.model, rows, explainers)
        figures = scoring.score(run.model, predictions)
        title = Path(name).name + " (synthetic)" * (name == "toy")
        print(report.table(title, args.explainer or settings.method, figures, settings.k))
        if judge:
            figures["audit"] = audit.audit(run, judge, predictions)
            print("\n" + audit.table(figures["audit"]))
        if args.out:
            write_json(args.out, figures)
        if args.eraser:
            records = (report.eraser_record(p, i, run.labels, max(settings.k)) for i, p in enumerate(predictions))
            write_text(args.eraser, "".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
