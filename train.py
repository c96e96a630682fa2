"""Train REFER or a baseline, keep the weights that validate best, and score them on the test rows.

python train.py                          # synthetic data, a minute or two
python train.py --dataset esnli-small    # real data, up to an hour on a laptop
python train.py --dataset esnli-small --resume
python train.py --dataset my_reviews.csv --method sgt
python train.py --dataset my_reviews.csv --classifier path/to/yours   # train only an extractor
torchrun --nproc_per_node 4 train.py --dataset esnli
"""

from pathlib import Path

from files import UserError, command
from settings import Settings, parse_flags

# These load torch, so they wait until they are used, and --help answers at once.
lazy import runs
lazy import training
lazy from formats import Row, collate
lazy from hardware import autocast, ranks
lazy from method import Method


class Trainer:
    """What updates a model, or the part of it that its current stage trains."""

    def __init__(self, model: Method) -> None:
        self.model = model
        self.optimizer = training.make_optimizer(model)  # AdamW; lower layers learn more slowly
        self.scaler = training.make_scaler(model.settings)  # it does nothing, except in float16

    def step(self, rows: list[Row], lr: float) -> dict[str, float]:
        """One update. Returns the loss, its terms, and AIMLE's state."""
        model = self.model
        settings = model.settings
        terms = []
        # Under torchrun each process takes its share of the rows. If those would not fit in
        # memory they run in parts, whose gradients add up. Mostly there is just one part.
        for part in training.in_parts(ranks.share(rows), settings.batch_tokens, len(settings.k)):
            batch = collate(part, settings.device, step=rows)
            with autocast(settings.device, settings.dtype):
                losses = model.loss(batch)
            # Back through the task model, the gate, top-k and the extractor.
            self.scaler.scale(losses["loss"]).backward()
            terms.append(losses)
        ranks.combine(model)

        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=False)
        return training.read_out(terms, model)


def fit_stage(
    model: Method, train_rows: list[Row], val_rows: list[Row], journal: training.Journal
) -> None:
    """The training loop. The journal writes the log and the weights, and knows where to resume."""
    settings = model.settings
    trainer = Trainer(model)
    schedule = training.Schedule(train_rows, settings, model.stages[model.stage])
    parts = {"optimizer": trainer.optimizer, "scaler": trainer.scaler}  # a checkpoint holds them

    with journal.open(schedule.steps, **parts), training.stop_requests() as stop:
        for step in range(journal.state.step + 1, schedule.steps + 1):
            if journal.state.since_best >= settings.patience:
                print(f"stopped early: no new best in {settings.patience} validations")
                break

            rows = schedule.rows(step)
            lr = schedule.lr(step)
            schedule.seed(step)
            model.train()
            record: dict = {"step": step, "lr": lr} | trainer.step(rows, lr)
            journal.count(len(rows), record["loss"])

            if schedule.ends_epoch(step):
                record["val"] = training.validate(model, val_rows)
                journal.keep_if_best(record["val"])
            elif schedule.samples_curve(step):
                record["val"] = training.validate(model, val_rows)
            journal.log(record)

            stopping = ranks.any_of(stop.is_set())  # Ctrl-C waits for the end of the step
            if stopping or journal.checkpoint_is_due(schedule.ends_epoch(step)):
                journal.save_checkpoint()
            if stopping:
                raise KeyboardInterrupt


def fit(
    model: Method, train_rows: list[Row], val_rows: list[Row], folder: Path, n_test: int = 0
) -> dict:
    """Train each stage in turn (REFER has one), and leave the best weights in `model`."""
    journal = training.Journal(folder, model, train_rows + val_rows, len(val_rows) + n_test)
    for stage in journal.stages_left():
        model.stage = stage
        fit_stage(model, train_rows, val_rows, journal)
        journal.load_best()
    return journal.speed()


def train(settings: Settings, folder: Path, resume: bool = False) -> None:
    """One run, from the data to the figures."""
    print(f"preset {settings.preset}: {settings.encoder} on {settings.device} in {settings.dtype}")
    if resume and runs.finished(folder):
        return training.show_again(folder)

    with ranks.main_first():  # one process downloads, and the others find the files
        dataset, run = training.load(settings, folder)
    train_rows = training.prepare(dataset, "train", run)
    val_rows = training.prepare(dataset, "val", run)
    test_rows = training.prepare(dataset, "test", run)
    # With no highlights these have no plausibility loss, while the folder keeps what was asked for.
    usable = training.suit_to_rows(run.model, train_rows, dataset.title)

    with runs.claim(folder, run, dataset, resume):  # no second job can train here meanwhile
        print(f"writing to {folder}")
        run.model.settings = usable
        speed = fit(run.model, train_rows, val_rows, folder, len(test_rows))
        training.choose_threshold(run.model, val_rows, folder)  # for --k auto
        training.finish(run.model, test_rows, dataset.title, speed, folder)


def main(argv: list[str] | None = None) -> None:
    given = parse_flags(__doc__, argv)
    resume = given.pop("resume")
    folder = (given.pop("out") or runs.default_folder(given, resume)).expanduser()
    advice = f"interrupted; to go on, run the same command with --out {folder} --resume"
    with command(advice), ranks.joined():
        if "classifier" in given and "dataset" not in given and not resume:
            raise UserError("--classifier needs a --dataset: texts like those that it will explain")
        if resume and not folder.exists():
            raise UserError(f"{folder} does not exist, so there is no run to resume; check --out")
        train(runs.settings_for(folder, resume, given), folder, resume)


if __name__ == "__main__":
    main()
