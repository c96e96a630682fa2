"""The run folder: all that a run writes, and all that is needed to load it again.

settings.json    format version, settings, the encoder's shape, the labels
tokenizer.json
model.pt         the weights that validated best
log.jsonl        a line for each step and each validation
checkpoint.pt    what --resume needs; there only until the run has finished
metrics.json     written last, so it marks a finished run
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from files import UserError, atomic, cause, reading
from model import Encoder, EncoderConfig
from refer import REFER
from settings import Settings, flag_name, resolve
from tokenizer import Tokenizer, read_tokenizer

FORMAT = 1  # a change to what a folder holds needs a new number, and a migration in `describe`
SETTINGS, TOKENIZER, WEIGHTS = "settings.json", "tokenizer.json", "model.pt"
LOG, CHECKPOINT, METRICS = "log.jsonl", "checkpoint.pt", "metrics.json"
MAY_CHANGE = ("device", "dtype", "data_dir", "save_every", "batch_tokens")  # on resuming: these follow the machine
RESTORE = "restore it from a copy, or train again in another --out"


@dataclass(frozen=True)
class Run:
    model: REFER
    tokenizer: Tokenizer
    labels: tuple[str, ...]


def default_folder(dataset: str, resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one taken."""

    def folder(number: int) -> Path:
        return Path("runs", dataset if number == 1 else f"{dataset}-{number}")

    free = next(n for n in count(1) if not folder(n).exists())
    return folder(max(1, free - 1) if resume else free)


def settings_for(folder: Path, resume: bool, given: dict[str, Any]) -> Settings:
    """The settings of a new run in `folder`, or of the one there that is to be resumed."""
    if not (folder / SETTINGS).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is neither a run nor an empty folder; choose another --out")
        return resolve(**given)
    if not resume:
        raise UserError(f"{folder} already holds a run; add --resume to go on with it, or choose another --out")
    saved = describe(folder)[0]
    moved = given.get("device", saved.device) != saved.device  # then the old dtype may be a slow one
    settings = resolve(**asdict(saved) | {"dtype": "auto" if moved else saved.dtype} | given)
    for name in given:
        if name not in MAY_CHANGE and getattr(settings, name) != getattr(saved, name):
            raise UserError(
                f"{folder} was started with {flag_name(name)} {getattr(saved, name)}, not {getattr(settings, name)}; "
                "leave the flag out to resume it, or choose another --out"
            )
    return settings


def create(folder: Path, run: Run, resume: bool) -> None:
    description = {
        "format": FORMAT,
        "settings": asdict(run.model.settings),
        "encoder": asdict(run.model.task.encoder.config),
        "labels": run.labels,
    }
    folder.mkdir(parents=True, exist_ok=True)
    if not (resume and (folder / SETTINGS).exists()):
        with (folder / SETTINGS).open("x") as claim:  # "x": of two runs that start together, one stops here
            claim.write(json.dumps(description, indent=2) + "\n")
    with atomic(folder / TOKENIZER) as file:
        file.write(run.tokenizer.backend.to_str().encode())


def describe(folder: Path) -> tuple[Settings, EncoderConfig, Sequence[str]]:
    with reading(folder / SETTINGS, RESTORE):
        saved = json.loads((folder / SETTINGS).read_bytes())
        if saved["format"] != FORMAT:
            raise UserError(f"{folder} has format {saved['format']!r}, and this release reads {FORMAT}; upgrade it")
        return Settings(**saved["settings"]), EncoderConfig(**saved["encoder"]), saved["labels"]


def rebuild(folder: Path, settings: Settings) -> Run:
    """The run's network, still without its weights."""
    _, config, labels = describe(folder)
    model = REFER(Encoder(config), len(labels), settings).to(settings.device)
    return Run(model, read_tokenizer(folder / TOKENIZER, RESTORE), tuple(labels))


def load(folder: str | Path, device: str = "auto", dtype: str = "auto") -> Run:
    """A run with its best weights, ready to predict. It needs nothing from outside its folder."""
    folder, here = Path(folder), resolve(device=device, dtype=dtype)
    run = rebuild(folder, replace(describe(folder)[0], device=here.device, dtype=here.dtype))
    load_weights(folder, run.model)
    return run


def load_weights(folder: Path, model: REFER) -> None:
    with reading(folder / WEIGHTS, RESTORE):
        model.load_state_dict(load_tensors(folder / WEIGHTS))
    model.eval()


def load_tensors(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)  # on CPU, so as not to hold GPU memory twice


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    try:
        with atomic(path) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
        raise UserError(f"{path}: cannot be written ({cause(error)}); make room, then add --resume") from error
