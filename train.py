"""Train REFER or a baseline, keep the weights that validate best, and score them on the test rows.

python train.py                          # synthetic data, about a minute
python train.py --dataset esnli-small    # real data, a few minutes on a laptop
python train.py --dataset esnli-small --resume
python train.py --dataset my_reviews.csv --method sgt
"""

import argparse
import json
import math
import re
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import data
import evaluate
import metrics
import report
import runs
from baselines import METHODS
from batches import Row, by_length, collate, within_budget
from explanation import explanation, page
from files import UserError, command, notice, printable, reading, write_json, write_text
from formats import Example
from model import Encoder
from pte import PtE
from refer import REFER, Method
from settings import Settings, add_flags, autocast, keep_freed_memory

PAGE_ROWS = 50
WARM_UP = 0.1  # the share of the steps over which the learning rate rises; it then falls to 0


def make_optimizer(model: Method, guided: bool = True) -> torch.optim.Optimizer:
    """AdamW as the paper's code has it, for the current stage. A group's "scale" is its share of the learning rate."""
    settings, depth, part = model.settings, model.config.layers, model.get_submodule(model.stage)
    extractor_lr = 1 if settings.plausibility and guided else settings.unguided_lr
    groups: dict[float, list[nn.Parameter]] = {}
    model.zero_grad()  # frees an earlier stage's
    for name, parameter in part.named_parameters():
        layers_above = depth if "encoder" in name else 0  # the embeddings, or a head
        if layer := re.search(r"layers\.(\d+)", name):
            layers_above = depth - 1 - int(layer[1])
        share = extractor_lr if name.startswith("extractor") else 1
        groups.setdefault(share * settings.layer_decay**layers_above, []).append(parameter)
    for module in part.modules():
        if isinstance(module, Encoder):
            module.prepare_to_train()
    scaled = [{"params": parameters, "scale": scale} for scale, parameters in groups.items()]
    return torch.optim.AdamW(scaled, betas=(0.9, 0.98), weight_decay=0, fused=True)


def train_step(model: Method, optimizer: torch.optim.Optimizer, rows: Sequence[Row], lr: float) -> dict[str, float]:
    """One update, on as many rows at a time as fit the token budget. Returns the loss and its terms."""
    settings, terms = model.settings, []
    # A row is held about three times over: in the extractor, whole, and cut in two. Each further k adds one.
    for part in within_budget(rows, settings.batch_tokens * 3 // (2 + len(settings.k))):
        with autocast(settings):
            losses = model.loss(collate(part, settings.device, step=rows))
        losses["loss"].backward()
        terms.append(torch.stack(list(losses.values())).detach())
    for group in optimizer.param_groups:
        group["lr"] = lr * group["scale"]
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return dict(zip(losses, torch.stack(terms).sum(0).tolist(), strict=True))


@torch.no_grad()
def validate(model: Method, rows: Sequence[Row]) -> dict[str, Any]:
    """The validation figures, and as "score" the sum of those that the run trains for."""
    settings = model.eval().settings
    if model.stage != list(model.stages)[-1]:  # it cannot answer yet, so its loss decides
        with autocast(settings):
            parts = within_budget(sorted(rows, key=lambda row: row.size), settings.batch_tokens)
            return {"score": -sum(model.loss(collate(part, settings.device, rows))["loss"].item() for part in parts)}
    explainers = evaluate.pick_explainers(model) if settings.faithfulness or settings.plausibility else {}
    figures = evaluate.score(
        model, evaluate.predict(model, rows, explainers, settings.k if settings.faithfulness else ())
    )
    total = figures["accuracy"] + 1 / figures.get("perplexity", math.inf)  # not BLEU, which copying scores well on
    if settings.faithfulness:
        total += metrics.aopc([(at["comp"] - at["suff"]) / 2 for at in figures["by_k"].values()])
    if settings.plausibility:  # otherwise highlights must not even choose the weights
        total += figures.get("auprc", 0.0)
    return {"score": total} | {name: value for name, value in figures.items() if name not in ("right", "wrong")}


@dataclass
class Progress:
    """With the weights and the optimiser, all of a run's state: the rest follows from the seed and the step."""

    fingerprint: int  # of the training and validation rows
    stage: int = 0
    step: int = 0  # within the stage, as are best_score and since_best
    examples: int = 0
    seconds: float = 0.0
    best_score: float = -math.inf
    since_best: int = 0  # validations
    log_bytes: int = 0


def restore(folder: Path, model: Method, rows: Sequence[Row]) -> tuple[Progress, dict[str, Any] | None]:
    """Load the checkpoint's weights, if there is one. Returns its progress and its optimiser's state."""
    fingerprint = 0
    for row in rows:
        fingerprint = zlib.crc32(b"%d" % row.example.label + row.tokens.tobytes() + row.gold.tobytes(), fingerprint)
        if isinstance(model, PtE):
            fingerprint = zlib.crc32(ascii(row.example.explanations).encode(), fingerprint)
    for leftover in folder.glob("*.partial"):  # from a kill in the middle of a write
        leftover.unlink()
    if not (folder / runs.CHECKPOINT).exists():
        return Progress(fingerprint), None
    with reading(folder / runs.CHECKPOINT, "delete it, and --resume will train from the start"):
        saved = runs.load_tensors(folder / runs.CHECKPOINT)
        model.load_state_dict(saved["model"])
        progress, moments = Progress(**saved["progress"]), saved["optimizer"]
    if progress.fingerprint != fingerprint:
        raise UserError(f"{folder} was started on other {model.settings.dataset} rows than these; check --data-dir")
    print(f"resuming from step {progress.step:,}")
    return progress, moments


def batch_order(rows: Sequence[Row], settings: Settings, start: int, per_epoch: int) -> Iterator[list[Row]]:
    """The rows of each step from `start` on, without end."""
    for epoch in count(start // per_epoch):
        batches = by_length(rows, settings.batch_size, np.random.default_rng([settings.seed, epoch]))
        yield from batches[max(0, start - epoch * per_epoch) :]


def check_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(f"{what} is {value} at step {step}; train again with a lower --lr")


def fit(model: Method, train_rows: Sequence[Row], val_rows: Sequence[Row], folder: Path) -> dict[str, float]:
    """Train each stage in turn. This leaves the best weights in `model`, and returns metrics.json's "train"."""
    state, moments = restore(folder, model, [*train_rows, *val_rows])
    resumed = state.step
    for stage, name in list(enumerate(model.stages))[state.stage :]:
        model.stage = name
        if stage > state.stage:
            state, moments = replace(state, stage=stage, step=0, best_score=-math.inf, since_best=0), None
        optimizer = make_optimizer(model, guided=any(row.gold.any() for row in train_rows))
        if moments:
            optimizer.load_state_dict(moments)
        best = folder / (runs.WEIGHTS if stage == len(model.stages) - 1 else runs.STAGE)
        fit_stage(model, optimizer, train_rows, val_rows, state, best)
        runs.load_weights(best, model)
    return {
        "seconds": state.seconds,
        "examples_per_second": state.examples / state.seconds,
        "resumed_from_step": resumed,
    }


def fit_stage(
    model: Method,
    optimizer: torch.optim.Optimizer,
    train_rows: Sequence[Row],
    val_rows: Sequence[Row],
    state: Progress,
    best: Path,
) -> None:
    """The training loop. It saves the weights that validate best to `best`."""
    settings, folder = model.settings, best.parent
    per_epoch = math.ceil(len(train_rows) / settings.batch_size)
    steps = min(math.ceil(model.stages[model.stage] * settings.epochs) * per_epoch, settings.max_steps or sys.maxsize)
    warm_up, began = math.ceil(WARM_UP * steps), time.perf_counter() - state.seconds
    order = batch_order(train_rows, settings, state.step, per_epoch)

    name = f"training {model.stage}".strip()
    bar = tqdm(desc=name, total=steps, initial=state.step, unit="step", smoothing=0.05, mininterval=1)
    with bar, (folder / runs.LOG).open("ab", buffering=0) as log:
        log.truncate(min(state.log_bytes, log.tell()))  # the lines since the checkpoint will be written again
        while state.step < steps and state.since_best < settings.patience:
            batch = next(order)
            state.step += 1
            state.examples += len(batch)
            # Seeded by the step, noise and dropout repeat on resuming. The CPU's generator keeps 32 bits.
            torch.manual_seed(int(np.random.SeedSequence([settings.seed, state.step]).generate_state(1)[0]))
            lr = settings.lr * min(state.step / warm_up, (steps - state.step + 1) / (steps - warm_up + 1))
            losses = train_step(model.train(), optimizer, batch, lr)
            check_finite("the loss", losses["loss"], state.step)
            record: dict[str, Any] = {"step": state.step, "lr": lr, **losses}
            record |= {"stage": model.stage} if model.stage else {}
            record |= {"beta": float(model.aimle.beta)} if isinstance(model, REFER) else {}
            bar.set_postfix(loss=f"{losses['loss']:.3f}", refresh=False)
            bar.update()

            if state.step % per_epoch == 0 or state.step == steps:
                record["val"] = val = validate(model, val_rows)
                check_finite("the validation score", val["score"], state.step)
                state.since_best += 1
                if val["score"] > state.best_score:
                    state.best_score, state.since_best = val["score"], 0
                    runs.save_tensors(best, model.state_dict())
                shown = ", ".join(f"{key} {val[key]:.3f}" for key in ("accuracy", "bleu", "score") if key in val)
                bar.write(f"step {state.step}: val {shown}{'' if state.since_best else ' (best)'}")

            log.write(json.dumps(record).encode() + b"\n")
            state.seconds, state.log_bytes = time.perf_counter() - began, log.tell()
            if "val" in record or state.step % settings.save_every == 0:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "progress": asdict(state)}
                runs.save_tensors(folder / runs.CHECKPOINT, saved)

    if state.step < steps:
        print(f"stopped early at step {state.step}: no new best in {settings.patience} validations")


def prepare(dataset: data.Dataset, split: str, run: runs.Run) -> list[Row]:
    """Sample and tokenize the "train", "val" or "test" split, and say what was left out."""
    settings, examples = run.model.settings, getattr(dataset, split)
    # Whatever their seeds, runs are scored on the same rows.
    size, seed = (settings.train_size, settings.seed) if split == "train" else (settings.eval_size, 0)
    chosen = data.sample(examples, size, seed)
    rows = run.encode(thin(chosen, settings) if split == "train" else chosen, f"{dataset.title} {split}")
    line = f"{dataset.title} {split}: {len(rows):,} rows"
    if len(rows) < len(examples):
        lift = "--train-size" if split == "train" else "--eval-size"
        line += f", a seeded sample of {len(examples):,} ({lift} {len(examples)} takes all)"
    if truncated := sum(row.truncated for row in rows):
        line += f"; {truncated:,} truncated to {run.max_length} tokens"
    print(printable(line), flush=True)
    return rows


def thin(examples: list[Example], settings: Settings) -> list[Example]:
    """Apply --highlights. For one seed, the rows of a smaller share are among those of a larger one."""
    marked = np.random.default_rng(settings.seed).permutation([i for i, e in enumerate(examples) if e.highlight])
    dropped = set(marked[math.ceil(round(settings.highlights * len(marked), 6)) :].tolist())
    return [replace(example, highlight=None) if i in dropped else example for i, example in enumerate(examples)]


def check_supervision(model: Method, rows: Sequence[Row], title: str) -> None:
    method = model.settings.method
    if isinstance(model, PtE) and not any(row.example.explanations for row in rows):
        raise UserError(f"{title}: no training row has an explanation, and --method {method} learns from those")
    if model.settings.plausibility and not any(row.gold.any() for row in rows):
        if model.defaults.get("plausibility") == 0:
            raise UserError(f"{title}: no training row has a highlight; leave out --plausibility")
        notice(f"{title}: no training row has a highlight, so there is no plausibility loss")


def train(settings: Settings, folder: Path, resume: bool = False) -> dict[str, Any]:
    """Train and test one run. Returns what it writes to metrics.json."""
    print(f"preset {settings.preset}: {settings.encoder} on {settings.device} in {settings.dtype}", flush=True)
    if resume and (folder / runs.METRICS).exists():
        print(f"{folder} has already finished\n")
        with reading(folder / runs.METRICS, runs.RESTORE):
            results = json.loads((folder / runs.METRICS).read_bytes())
            print(report.table(results["dataset"], settings.method, results["test"], settings.k))
        return results

    keep_freed_memory()
    dataset = data.load_dataset(settings.dataset, settings.data_dir, settings.seed)
    if not (dataset.train and dataset.val and dataset.test):
        raise UserError(f"{dataset.title} lacks train, val or test rows; to test a run on it, use score.py --dataset")
    started, first = resume and (folder / runs.CHECKPOINT).exists(), dataset.train[0]
    run = (
        runs.rebuild(folder, settings)
        if started
        else runs.new(settings, dataset.labels, len(first.texts), len(first.choices))
    )
    if run.labels != dataset.labels:
        raise UserError(f"{folder} was started on other labels than those of {dataset.title}")
    train_rows, val_rows, test_rows = (prepare(dataset, split, run) for split in ("train", "val", "test"))
    check_supervision(run.model, train_rows, dataset.title)
    if not started:
        runs.create(folder, run, resume)  # only now, so that a failed download leaves no folder in the way
    print(f"writing to {folder}", flush=True)

    training = fit(run.model, train_rows, val_rows, folder)
    predictions = evaluate.test(run.model, test_rows, evaluate.pick_explainers(run.model))
    results = {"dataset": dataset.title, "train": training, "test": evaluate.score(run.model, predictions)}
    drawn = np.random.default_rng(0).permutation(len(predictions))[:PAGE_ROWS]  # by seed, not the best ones
    shown = [explanation(predictions[i], run.labels, settings.k) for i in drawn]
    write_text(folder / runs.PAGE, page(f"{settings.method} on {dataset.title}: {len(shown)} test rows", shown))
    write_json(folder / runs.METRICS, results)
    for name in (runs.CHECKPOINT, runs.STAGE):
        (folder / name).unlink(missing_ok=True)

    print(f"trained in {training['seconds']:.0f} s, {training['examples_per_second']:.1f} examples a second\n")
    print(report.table(dataset.title, settings.method, results["test"], settings.k))
    print(*(f"\n{example.text(limit=100)}" for example in shown[:3]), f"\nmore in {folder / runs.PAGE}", sep="\n")
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, list(METHODS))
    parser.add_argument("--out", type=Path, help="the run folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    given = vars(parser.parse_args(argv))
    resume = given.pop("resume")
    dataset, method = (given.get(name, getattr(Settings, name)) for name in ("dataset", "method"))
    folder = (given.pop("out") or runs.default_folder(dataset, method, resume)).expanduser()
    with command(f"interrupted; to go on, run the same command with --out {folder} --resume"):
        try:
            train(runs.settings_for(folder, resume, given), folder, resume)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "out of memory; lower --batch-tokens and --resume, or start with a lower --max-length"
            ) from error


if __name__ == "__main__":
    main()
