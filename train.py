"""Train REFER, keep the weights that validate best, and score them on the test rows.

python train.py                          # synthetic data, about a minute
python train.py --dataset esnli-small    # real data, a few minutes on a laptop
python train.py --dataset esnli-small --resume
"""

import argparse
import json
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import data
import metrics
import report
import runs
from batches import Row, by_length, collate, encode, within_budget
from evaluate import predict, score
from files import UserError, cause, reading, write_json
from model import load_encoder
from refer import REFER
from settings import Settings, add_flags, autocast
from tokenizer import load_tokenizer

WARM_UP = 0.1  # the share of the steps over which the learning rate rises; it then falls to 0

# On CPU, torch generates a bf16 kernel for each shape, and by default keeps too few for all our lengths.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")


def make_optimizer(model: REFER) -> torch.optim.Optimizer:
    """AdamW as the paper's code has it. Each group's "scale" is its share of the learning rate."""
    settings, depth = model.settings, model.task.encoder.config.layers
    extractor_lr = 1 if settings.plausibility else settings.unguided_lr
    groups: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        layers_above = depth if "encoder" in name else 0  # the embeddings, or a head
        if layer := re.search(r"layers\.(\d+)", name):
            layers_above = depth - 1 - int(layer[1])
        share = extractor_lr if name.startswith("extractor") else 1
        groups.setdefault(share * settings.layer_decay**layers_above, []).append(parameter)
    model.task.encoder.prepare_to_train()
    model.extractor.encoder.prepare_to_train()
    scaled = [{"params": parameters, "scale": scale} for scale, parameters in groups.items()]
    return torch.optim.AdamW(scaled, betas=(0.9, 0.98), weight_decay=0, fused=True)


def train_step(model: REFER, optimizer: torch.optim.Optimizer, rows: Sequence[Row], lr: float) -> dict[str, float]:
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


def validate(model: REFER, rows: Sequence[Row]) -> dict[str, Any]:
    """The validation figures, and as "score" the sum of those that the run trains for."""
    settings = model.settings
    figures = score(rows, predict(model, rows, settings.k), settings.k)
    total = figures["accuracy"]
    if settings.faithfulness:
        total += metrics.aopc([(at["comp"] - at["suff"]) / 2 for at in figures["by_k"].values()])
    if settings.plausibility:  # otherwise highlights must not even choose the weights
        total += figures.get("auprc", 0.0)
    return {"score": total} | figures


@dataclass
class Progress:
    """With the weights and the optimiser, all of a run's state: the rest follows from the seed and the step."""

    fingerprint: int  # of the training and validation rows
    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    best_score: float = -math.inf
    since_best: int = 0  # validations
    log_bytes: int = 0


def restore(folder: Path, model: REFER, optimizer: torch.optim.Optimizer, rows: Sequence[Row]) -> Progress:
    """Load the checkpoint, if there is one."""
    fingerprint = 0
    for row in rows:
        fingerprint = zlib.crc32(b"%d" % row.example.label + row.tokens.tobytes() + row.gold.tobytes(), fingerprint)
    for leftover in folder.glob("*.partial"):  # from a kill in the middle of a write
        leftover.unlink()
    if not (folder / runs.CHECKPOINT).exists():
        return Progress(fingerprint)
    with reading(folder / runs.CHECKPOINT, "delete it, and --resume will train from the start"):
        saved = runs.load_tensors(folder / runs.CHECKPOINT)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        progress = Progress(**saved["progress"])
    if progress.fingerprint != fingerprint:
        raise UserError(f"{folder} was started on other {model.settings.dataset} rows than these; check --data-dir")
    print(f"resuming from step {progress.step:,}")
    return progress


def batch_order(rows: Sequence[Row], settings: Settings, start: int, per_epoch: int) -> Iterator[list[Row]]:
    """The rows of each step from `start` on, without end."""
    for epoch in count(start // per_epoch):
        batches = by_length(rows, settings.batch_size, np.random.default_rng([settings.seed, epoch]))
        yield from batches[max(0, start - epoch * per_epoch) :]


def check_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(f"{what} is {value} at step {step}; train again with a lower --lr")


def fit(model: REFER, train_rows: Sequence[Row], val_rows: Sequence[Row], folder: Path) -> dict[str, float]:
    """The training loop. It leaves the best weights in `model`, and returns metrics.json's "train"."""
    settings, optimizer = model.settings, make_optimizer(model)
    state = restore(folder, model, optimizer, [*train_rows, *val_rows])
    per_epoch = math.ceil(len(train_rows) / settings.batch_size)
    steps = min(settings.epochs * per_epoch, settings.max_steps or sys.maxsize)
    warm_up = math.ceil(WARM_UP * steps)
    first_step, began = state.step, time.perf_counter() - state.seconds
    order = batch_order(train_rows, settings, first_step, per_epoch)

    bar = tqdm(desc="training", total=steps, initial=first_step, unit="step", smoothing=0.05, mininterval=1)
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
            record: dict[str, Any] = {"step": state.step, "lr": lr, **losses, "beta": float(model.aimle.beta)}
            bar.set_postfix(loss=f"{losses['loss']:.3f}", refresh=False)
            bar.update()

            if state.step % per_epoch == 0 or state.step == steps:
                record["val"] = val = validate(model, val_rows)
                check_finite("the validation score", val["score"], state.step)
                state.since_best += 1
                if val["score"] > state.best_score:
                    state.best_score, state.since_best = val["score"], 0
                    runs.save_tensors(folder / runs.WEIGHTS, model.state_dict())
                verdict = "" if state.since_best else " (best)"
                bar.write(f"step {state.step}: val accuracy {val['accuracy']:.3f}, score {val['score']:.3f}{verdict}")

            log.write(json.dumps(record).encode() + b"\n")
            state.seconds, state.log_bytes = time.perf_counter() - began, log.tell()
            if "val" in record or state.step % settings.save_every == 0:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "progress": asdict(state)}
                runs.save_tensors(folder / runs.CHECKPOINT, saved)

    if state.step < steps:
        print(f"stopped early at step {state.step}: no new best in {settings.patience} validations")
    runs.load_weights(folder, model)
    speed = state.examples / state.seconds
    return {"seconds": state.seconds, "examples_per_second": speed, "resumed_from_step": first_step}


def new_run(settings: Settings, labels: tuple[str, ...]) -> runs.Run:
    encoder, tokenizer = load_encoder(settings.encoder, settings.max_length or 0), load_tokenizer(settings.encoder)
    if tokenizer.backend.get_vocab_size() > encoder.config.vocab:
        raise UserError(f"{settings.encoder}: the tokenizer has more pieces than the weights have rows")
    torch.manual_seed(settings.seed)
    return runs.Run(REFER(encoder, len(labels), settings).to(settings.device), tokenizer, labels)


def prepare(dataset: data.Dataset, split: str, run: runs.Run) -> list[Row]:
    """Sample and tokenize the "train", "val" or "test" split, and say what was left out."""
    settings, examples = run.model.settings, getattr(dataset, split)
    if not examples:
        raise UserError(f"{dataset.title} has no {split} rows; check the files in --data-dir")
    # Whatever their seeds, runs are scored on the same rows.
    size, seed = (settings.train_size, settings.seed) if split == "train" else (settings.eval_size, 0)
    max_length = settings.max_length or run.model.task.encoder.config.positions
    rows = [encode(example, run.tokenizer, max_length) for example in data.sample(examples, size, seed)]
    line = f"{dataset.title} {split}: {len(rows):,} rows"
    if len(rows) < len(examples):
        lift = "--train-size" if split == "train" else "--eval-size"
        line += f", a seeded sample of {len(examples):,} ({lift} {len(examples)} takes all)"
    if truncated := sum(row.truncated for row in rows):
        line += f"; {truncated:,} truncated to {max_length} tokens"
    print(line, flush=True)
    return rows


def train(settings: Settings, folder: Path, resume: bool = False) -> dict[str, Any]:
    """Train and test one run. Returns what it writes to metrics.json."""
    print(f"preset {settings.preset}: {settings.encoder} on {settings.device} in {settings.dtype}", flush=True)
    if resume and (folder / runs.METRICS).exists():
        print(f"{folder} has already finished\n")
        with reading(folder / runs.METRICS, runs.RESTORE):
            results = json.loads((folder / runs.METRICS).read_bytes())
            print(report.table(results["dataset"], results["test"], settings.k))
        return results

    dataset = data.load_dataset(settings.dataset, settings.data_dir)
    started = resume and (folder / runs.CHECKPOINT).exists()
    run = runs.rebuild(folder, settings) if started else new_run(settings, dataset.labels)
    train_rows, val_rows, test_rows = (prepare(dataset, split, run) for split in ("train", "val", "test"))
    if not started:
        runs.create(folder, run, resume)  # only now, so that a failed download leaves no folder in the way
    print(f"writing to {folder}", flush=True)

    training = fit(run.model, train_rows, val_rows, folder)
    predictions = predict(run.model, test_rows, sorted({*metrics.AOPC_KS, *settings.k}))
    results = {"dataset": dataset.title, "train": training, "test": score(test_rows, predictions, settings.k)}
    write_json(folder / runs.METRICS, results)
    (folder / runs.CHECKPOINT).unlink()

    print(f"trained in {training['seconds']:.0f} s, {training['examples_per_second']:.1f} examples a second\n")
    print(report.table(dataset.title, results["test"], settings.k))
    print(report.examples(test_rows, predictions, run.labels, max(settings.k)))
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser)
    parser.add_argument("--out", type=Path, help="the run folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    given = vars(parser.parse_args(argv))
    resume = given.pop("resume")
    folder = (given.pop("out") or runs.default_folder(given.get("dataset", Settings.dataset), resume)).expanduser()
    try:
        train(runs.settings_for(folder, resume, given), folder, resume)
    except UserError as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: out of memory; lower --batch-tokens and --resume, or start again with a lower --max-length")
    except OSError as error:
        sys.exit(f"error: {error.filename or folder}: {cause(error)}")
    except KeyboardInterrupt:
        print(f"\ninterrupted; to go on, run the same command with --out {folder} --resume", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
