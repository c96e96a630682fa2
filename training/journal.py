"""What a run writes as it trains: the log, the best weights, and checkpoints to resume from."""

import json
import math
import signal
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import runs
from files import UserError, atomic
from formats import Row
from hardware import ranks, upkeep
from method import Method

SAVE_SECONDS = 120  # between checkpoints...
SAVE_SHARE = 0.015  # ...or more, so that writing them takes no more than this share of the time
FORECAST_STEPS = 20  # after so many, the run says how long it will take


@dataclass
class Progress:
    """With the weights and the optimiser, this is all of a run's state."""

    fingerprint: int  # of the training and validation rows
    stage: int = 0
    step: int = 0  # within the stage, as are best_score and since_best
    examples: int = 0
    seconds: float = 0.0
    best_score: float = -math.inf
    since_best: int = 0  # validations
    log_bytes: int = 0


class Journal:
    def __init__(self, folder: Path, model: Method, rows: list[Row], scored_rows: int) -> None:
        """If the folder has a checkpoint, this loads its weights and goes on from there."""
        self.scored_rows = scored_rows  # those that the run will validate and test on
        self.folder = folder
        self.model = model
        self.state = Progress(fingerprint(rows, model.writes))
        self.saved: dict = {}
        if (folder / runs.CHECKPOINT).exists():
            remedy = "delete it, and --resume will train from the start"
            self.saved = runs.load_weights(folder / runs.CHECKPOINT, model, remedy)
            if self.saved["progress"]["fingerprint"] != self.state.fingerprint:
                raise UserError(
                    f"{folder} was started on other {model.settings.dataset} rows than these; "
                    "restore them"
                )
            self.state = Progress(**self.saved["progress"])
            print(f"resuming from step {self.state.step:,}")
        self.resumed_from = self.state.step

    def stages_left(self) -> Iterator[str]:
        names = list(self.model.stages)
        for name in names[self.state.stage :]:
            self.best = self.folder / (runs.WEIGHTS if name == names[-1] else runs.STAGE)
            yield name
            self.state = replace(self.state, step=0, best_score=-math.inf, since_best=0)
            self.state.stage += 1

    @contextmanager
    def open(self, steps: int, **parts: Any) -> Iterator[None]:
        """Around one stage. The `parts` are what else has a `state_dict`, beside the model."""
        for name, part in parts.items():
            if state := self.saved.pop(name, None):
                part.load_state_dict(state)
        self.parts = {"model": self.model} | parts
        self.steps = steps
        self.ticks: list[float] = []  # when its first steps ended
        self.next_save = time.monotonic() + SAVE_SECONDS
        self.began = time.perf_counter() - self.state.seconds
        self.bar = tqdm(
            desc=self.model.stage or "training",
            total=steps,
            initial=self.state.step,
            mininterval=1,
            disable=not ranks.MAIN,
        )
        with self.bar, ranks.open_on_main(self.folder / runs.LOG) as self.file:
            if self.file.tell() > self.state.log_bytes:  # those steps will be taken again
                self.file.truncate(self.state.log_bytes)
            yield

    def count(self, rows: int, loss: float) -> None:
        self.state.step += 1
        self.state.examples += rows
        self.require_finite("the loss or a weight", math.isfinite(loss))
        self.bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.bar.update()
        upkeep(self.state.step)
        if len(self.ticks) < FORECAST_STEPS:
            self.ticks.append(time.monotonic())
            if len(self.ticks) == FORECAST_STEPS:
                self.forecast()

    def forecast(self) -> None:
        """Say how long it will take. The first half of the steps so far were warming up."""
        later = self.ticks[FORECAST_STEPS // 2 :]
        seconds_a_step = (later[-1] - later[0]) / (len(later) - 1)
        steps: float = self.steps - self.state.step
        what = "this stage"  # the next may cost much more, and gets a forecast of its own
        if self.state.stage == len(self.model.stages) - 1:
            what = "this run"
            steps += self.scored_rows / self.model.settings.batch_size  # they cost about as much
        self.bar.write(f"expect {what} to take {duration(steps * seconds_a_step)} more")

    def keep_if_best(self, figures: dict) -> None:
        self.require_finite("the validation score", math.isfinite(figures["score"]))
        shown = [
            f"{key} {figures[key]:.3f}" for key in ("accuracy", "bleu", "score") if key in figures
        ]
        line = f"step {self.state.step}: val {', '.join(shown)}"
        self.state.since_best += 1
        if figures["score"] > self.state.best_score:
            self.state.best_score = figures["score"]
            self.state.since_best = 0
            self.save(self.best, self.model.state_dict())
            line += " (best)"
        self.bar.write(line)

    def load_best(self) -> None:
        runs.load_weights(self.best, self.model)

    def log(self, record: dict) -> None:
        if self.model.stage:
            record["stage"] = self.model.stage
        self.file.write(json.dumps(record).encode() + b"\n")
        self.state.log_bytes = self.file.tell()
        self.state.seconds = time.perf_counter() - self.began

    def checkpoint_is_due(self, ends_epoch: bool) -> bool:
        step = self.state.step
        if every := self.model.settings.save_every:
            return ends_epoch or step % every == 0
        return step == self.steps or ranks.any_of(time.monotonic() > self.next_save)

    def save_checkpoint(self) -> None:
        began = time.monotonic()
        checkpoint = {name: part.state_dict() for name, part in self.parts.items()}
        self.save(self.folder / runs.CHECKPOINT, checkpoint | {"progress": asdict(self.state)})
        took = time.monotonic() - began
        self.next_save = time.monotonic() + max(SAVE_SECONDS, took / SAVE_SHARE)

    def save(self, path: Path, contents: dict) -> None:
        finite = torch.stack([weight.isfinite().all() for weight in self.model.parameters()])
        self.require_finite("the loss or a weight", bool(finite.all()))  # or a good file is lost
        if ranks.MAIN:
            with atomic(path) as file:
                torch.save(contents, file)
        ranks.wait()  # the others may read it next, or exit, upon which torchrun kills the writer

    def require_finite(self, what: str, finite: bool) -> None:
        if not finite:
            raise UserError(
                f"{what} is not finite at step {self.state.step}; train with a lower --lr"
            )

    def speed(self) -> dict:
        """metrics.json has this under "train"."""
        return {
            "seconds": self.state.seconds,
            "examples_per_second": self.state.examples / self.state.seconds,
            "resumed_from_step": self.resumed_from,
        }


def duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 45 else "under a minute"
    if seconds < 5400:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"


def fingerprint(rows: list[Row], with_explanations: bool) -> int:
    """A checksum of all that training reads. Checkpoints hold it, so it must never change."""
    checksum = 0
    for row in rows:
        arrays = row.tokens["id"], row.tokens["type"], row.tokens["word"], row.gold
        content = b"%d" % row.example.label + b"".join(array.tobytes() for array in arrays)
        if with_explanations:
            content += ascii(row.example.explanations).encode()
        checksum = zlib.crc32(content, checksum)
    return checksum


def read_out(parts: list[dict[str, Tensor]], model: Method) -> dict[str, float]:
    """A step's losses, summed over its parts and processes, and the model's one-number buffers."""
    losses: Counter = Counter()
    for part in parts:
        losses.update({name: loss.detach() for name, loss in part.items()})
    state = {name.split(".")[-1]: x for name, x in model.named_buffers() if x.ndim == 0}
    tensors: dict = {**losses, **state}
    # Read together, they are the step's one wait for a GPU.
    numbers = torch.stack([*tensors.values()]).tolist() if tensors else []
    record = dict(zip(tensors, numbers, strict=True))
    return ranks.total({name: record.pop(name) for name in losses}) | record


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Within this, Ctrl-C and a scheduler's SIGTERM only set the event, so a step can be saved."""
    asked = threading.Event()
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other can catch signals
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda *_: asked.set())
                restore.callback(signal.signal, number, previous)
        yield asked
    if asked.is_set() and ranks.WORLD == 1:  # it came while the last step was being saved
        raise KeyboardInterrupt
