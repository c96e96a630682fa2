"""The training loop that every method shares: steps, validation, and checkpoints from which it resumes exactly."""

import json
import math
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import ranks
import runs
import scoring
from batches import Row, by_length, collate, within_budget
from files import UserError
from hardware import autocast, release_memory
from method import Method
from model import Layer

WARM_UP = 0.1  # the share of the steps over which the learning rate rises; it then falls to 0


class Trainer:
    """What updates the part of a model that its current stage trains."""

    def __init__(self, model: Method) -> None:
        settings, depth = model.settings, model.config.layers
        model.requires_grad_(False).zero_grad()
        part = model.get_submodule(model.stage).requires_grad_()
        groups: dict[float, list[torch.Tensor]] = {}  # by their share of the learning rate
        for name, parameter in part.named_parameters():
            layer = re.search(r"layers\.(\d+)", name)  # with none, it is an embedding (below all) or a head (above)
            layers_above = (depth - 1 - int(layer[1])) if layer else (depth if "encoder" in name else 0)
            slow = name.startswith("extractor") and not settings.plausibility
            share = settings.layer_decay**layers_above * (settings.unguided_lr if slow else 1)
            groups.setdefault(share, []).append(parameter)
        scaled = [{"params": parameters, "scale": scale} for scale, parameters in groups.items()]
        self.optimizer = torch.optim.AdamW(scaled, betas=(0.9, 0.98), weight_decay=0, fused=True)  # the paper's code's
        for name, module in part.named_modules():
            if name.endswith(".tokens") and ranks.WORLD == 1 and module.weight.is_cpu:
                # A batch touches few rows: adding them to a standing gradient is faster than building a new table.
                module.sparse, module.weight.grad = True, torch.zeros_like(module.weight)
            if isinstance(module, Layer) and settings.compile:  # layer by layer, so that they share a few graphs
                module.compile(dynamic=True)
        self.model, self.shared = model, None
        if ranks.WORLD > 1:
            self.shared = DistributedDataParallel(model, forward_sync_buffers=False, find_unused_parameters=True)

    def step(self, rows: Sequence[Row], lr: float, stop: bool = False) -> dict[str, float]:
        """One update. Returns the loss, its terms, AIMLE's state, and whether any rank wants to `stop`."""
        settings, mine, terms = self.model.settings, rows[ranks.RANK :: ranks.WORLD], []
        # A row is held about three times over: in the extractor, whole, and cut in two. Each further k adds one.
        parts = list(within_budget(mine or rows[:1], settings.batch_tokens * 3 // (2 + len(settings.k))))
        weight = ranks.WORLD if mine else 0  # DDP averages what we want summed; a rank with no rows only keeps step
        for part in parts:
            with self.shared.no_sync() if self.shared and part is not parts[-1] else nullcontext():
                with autocast(settings.device, settings.dtype):
                    losses = (self.shared or self.model)(collate(part, settings.device, step=rows))
                (weight * losses["loss"]).backward()
            terms.append(weight * torch.stack(list(losses.values())).detach())
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"]
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

        # One tensor, so one exchange between ranks and one wait: the loss terms, then AIMLE's buffers, then `stop`.
        state = {name.rpartition(".")[2]: buffer for name, buffer in self.model.named_buffers()}
        found = torch.stack([*torch.stack(terms).sum(0), *state.values(), terms[0].new_full((), stop)]) / ranks.WORLD
        if self.shared:
            torch.distributed.all_reduce(found)
        for buffer, value in zip(state.values(), found[len(losses) :], strict=False):
            buffer.copy_(value)  # each rank adapted it to its own rows
        return dict(zip([*losses, *state, "stop"], found.tolist(), strict=True))  # the step's one wait for a GPU


@torch.no_grad()
def validate(model: Method, rows: Sequence[Row]) -> dict[str, Any]:
    """The validation figures, and as "score" the sum of those that the run trains for."""
    settings = model.eval().settings
    if model.stage != list(model.stages)[-1]:  # it cannot answer yet, so its loss decides
        parts = within_budget(sorted(rows, key=lambda row: row.size)[ranks.RANK :: ranks.WORLD], settings.batch_tokens)
        with autocast(settings.device, settings.dtype):
            losses = [model.loss(collate(part, settings.device, rows))["loss"].item() for part in parts]
        return {"score": -sum(ranks.gather(losses))}
    explainers = scoring.pick_explainers(model) if settings.faithfulness or settings.plausibility else {}
    cuts = settings.k if settings.faithfulness else ()
    figures = scoring.score(model, scoring.predict(model, rows, explainers, cuts))
    total = figures["accuracy"] + 1 / figures.get("perplexity", math.inf)  # not BLEU, which copying scores well on
    if settings.faithfulness:
        total += float(np.mean([(at["comp"] - at["suff"]) / 2 for at in figures["by_k"].values()]))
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


def fit(model: Method, train: Sequence[Row], val: Sequence[Row], folder: Path) -> dict[str, float]:
    """Train each stage in turn. This leaves the best weights in `model`, and returns metrics.json's "train"."""
    fingerprint, saved = 0, {}
    for row in (*train, *val):
        said = ascii(row.example.explanations).encode() if model.writes else b""
        identity = b"%d" % row.example.label + row.tokens.tobytes() + row.gold.tobytes() + said
        fingerprint = zlib.crc32(identity, fingerprint)
    state = Progress(fingerprint)
    if (folder / runs.CHECKPOINT).exists():
        saved = runs.load_weights(folder / runs.CHECKPOINT, model, "delete it, and --resume will train from the start")
        state = Progress(**saved.pop("progress"))
        if state.fingerprint != fingerprint:
            raise UserError(f"{folder} was started on other {model.settings.dataset} rows than these; restore them")
        print(f"resuming from step {state.step:,}")
    resumed = state.step
    for stage, name in list(enumerate(model.stages))[state.stage :]:
        if stage > state.stage:
            state = replace(state, stage=stage, step=0, best_score=-math.inf, since_best=0)
        model.stage, best = name, folder / (runs.WEIGHTS if stage == len(model.stages) - 1 else runs.STAGE)
        trainer = Trainer(model)
        if saved:
            trainer.optimizer.load_state_dict(saved.pop("optimizer"))
        fit_stage(trainer, train, val, state, best)
        del trainer  # and with it DDP's hooks
        ranks.gather([])  # until the main rank has written them
        runs.load_weights(best, model)
    return dict(seconds=state.seconds, examples_per_second=state.examples / state.seconds, resumed_from_step=resumed)


def fit_stage(trainer: Trainer, train: Sequence[Row], val: Sequence[Row], state: Progress, best: Path) -> None:
    """Steps, with a validation after each epoch. The weights that validate best are saved to `best`."""
    model, settings, folder = trainer.model, trainer.model.settings, best.parent
    per_epoch, epoch = math.ceil(len(train) / settings.batch_size), list[list[Row]]()
    steps = min(math.ceil(model.stages[model.stage] * settings.epochs) * per_epoch, settings.max_steps or sys.maxsize)
    warm_up, began = math.ceil(WARM_UP * steps), time.perf_counter() - state.seconds
    bar = tqdm(None, model.stage or "training", steps, initial=state.step, mininterval=1, disable=not ranks.MAIN)
    with bar, open(folder / runs.LOG if ranks.MAIN else os.devnull, "ab", 0) as log, stop_requests() as stop:
        if log.tell() > state.log_bytes:
            log.truncate(state.log_bytes)  # the lines since the checkpoint will be written again
        while state.step < steps and state.since_best < settings.patience:
            if not epoch or state.step % per_epoch == 0:
                rng = np.random.default_rng([settings.seed, state.step // per_epoch])
                epoch = by_length(train, settings.batch_size, rng)
            rows = epoch[state.step % per_epoch]
            state.step, state.examples = state.step + 1, state.examples + len(rows)
            # Seeded by the step, noise and dropout repeat on resuming. The CPU's generator keeps 32 bits.
            torch.manual_seed(int(np.random.SeedSequence([settings.seed, state.step, ranks.RANK]).generate_state(1)[0]))
            lr = settings.lr * min(state.step / warm_up, (steps - state.step + 1) / (steps - warm_up + 1))
            model.train()
            record: dict[str, Any] = {"step": state.step, "lr": lr} | trainer.step(rows, lr, stop.is_set())
            stopping, epoch_ends = record.pop("stop"), state.step % per_epoch == 0 or state.step == steps
            saving = stopping or epoch_ends or state.step % settings.save_every == 0
            checked = model.parameters() if saving else ()
            if not (math.isfinite(record["loss"]) and all(p.isfinite().all() for p in checked)):
                raise UserError(f"the loss or a weight is not finite at step {state.step}; train with a lower --lr")
            bar.set_postfix(loss=f"{record['loss']:.3f}", refresh=False)
            bar.update()
            release_memory(state.step)

            if epoch_ends:
                record["val"] = found = validate(model, val)
                if not math.isfinite(found["score"]):
                    raise UserError(f"the validation score is not finite at step {state.step}; train with a lower --lr")
                state.since_best += 1
                if found["score"] > state.best_score:
                    state.best_score, state.since_best = found["score"], 0
                    runs.save_tensors(best, model.state_dict())
                shown = ", ".join(f"{key} {found[key]:.3f}" for key in ("accuracy", "bleu", "score") if key in found)
                bar.write(f"step {state.step}: val {shown}{'' if state.since_best else ' (best)'}")

            log.write(json.dumps(record | ({"stage": model.stage} if model.stage else {})).encode() + b"\n")
            state.seconds, state.log_bytes = time.perf_counter() - began, log.tell()
            if saving:
                saved = dict(model=model.state_dict(), optimizer=trainer.optimizer.state_dict(), progress=asdict(state))
                runs.save_tensors(folder / runs.CHECKPOINT, saved)
            if stopping:
                ranks.gather([])  # torchrun kills the main rank, in the middle of its write, once another exits
                raise KeyboardInterrupt
    if state.step < steps:
        print(f"stopped early at step {state.step}: no new best in {settings.patience} validations")


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C, or a scheduler's SIGTERM, waits for the end of a step, which can be saved."""
    asked = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as restore:
        for number in signals:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: asked.set()))
        yield asked
    if asked.is_set() and ranks.WORLD == 1:  # it came during the last step, which has been saved
        raise KeyboardInterrupt
