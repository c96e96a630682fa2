"""Every setting of a run, declared once: its default, its limits, and the flag that sets it."""

import argparse
import ctypes
import math
import os
import platform
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from aimle import ESTIMATORS
from data import DATASETS
from files import UserError

BF16, FP32 = "bfloat16", "float32"

# On CPU, torch generates a bf16 kernel for each shape, and by default keeps too few for all our lengths.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")


def flag(default: Any, text: str, low: float | None = None, high: float = math.inf, **argument: Any) -> Any:
    """A setting with a flag. `low` and `high` bound a number; `argument` goes to argparse."""
    kind = {} if default is False else {"type": str if default is None else type(default)}
    return field(default=default, metadata={"argument": kind | argument | {"help": text}, "low": low, "high": high})


@dataclass(frozen=True)
class Settings:
    """The defaults are the laptop preset, chosen on validation data. experiments/tune.py tries others."""

    dataset: str = flag("toy", f"a file, a folder, or one of {', '.join(DATASETS)}; toy is synthetic")
    method: str = flag("refer", "how to train")  # one of baselines.METHODS
    preset: str = flag("laptop", "a set of defaults: paper on CUDA, laptop elsewhere", choices=["laptop", "paper"])
    encoder: str = flag("sentence-transformers/all-MiniLM-L6-v2", "hub name or folder: BERT, RoBERTa, BigBird or T5")
    data_dir: str | None = flag(None, "where data is kept (default: $REFER_DATA, else ~/.cache/nanorefer)")

    faithfulness: float = flag(0.8, "weight of the sufficiency and comprehensiveness losses", 0)
    plausibility: float = flag(2.0, "weight of the loss against human highlights", 0)
    k: tuple[int, ...] = flag((50,), "the rationale's size in percent of the words", 1, 100, type=int, nargs="+")
    estimator: str = flag("aimle", "the gradient through top-k", choices=list(ESTIMATORS))
    highlights: float = flag(1.0, "the share of the training rows that keep their human highlights", 0, 1)

    epochs: int = flag(4, "passes over the training rows", 1)
    max_steps: int | None = flag(None, "train for no more steps than this", 1, type=int)
    batch_size: int = flag(32, "examples a step", 1)
    batch_tokens: int = flag(4096, "tokens in memory at once; a larger step accumulates its gradient", 1)
    lr: float = flag(4e-4, "peak learning rate", 1e-12)
    train_size: int | None = flag(10_000, "train on a seeded sample of at most this many rows", 1)
    eval_size: int | None = flag(None, "use at most this many validation rows, and test rows", 1, type=int)
    max_length: int | None = flag(None, "truncate to this many tokens (default: the encoder's)", 8, 16_384, type=int)
    seed: int = flag(0, "for the new weights, the sample, the order and the noise", 0, 2**31)
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    dtype: str = flag("auto", "bfloat16 where the hardware has it", choices=["auto", BF16, FP32])
    compile: bool = flag(False, "compile the encoder's layers; meant for CUDA", action="store_true")
    save_every: int = flag(500, "steps between checkpoints; each validation writes one too", 1)

    # These have no flag: edit them here, or pass them to `resolve`.
    patience: int = 2  # stop after this many validations in a row with no new best
    layer_decay: float = 0.75  # each layer learns this much slower than the one above it
    unguided_lr: float = 0.25  # the extractor's share of lr with no highlights, since AIMLE's gradient alone is noisy
    smoothing: float = 0.1  # of the labels, in all three passes: on few rows the task model grows overconfident
    dropout: float = 0.1
    noise: float = 0.5  # scale of AIMLE's Gumbel noise
    target: float = 4.0  # the words in every 20 that AIMLE's step should flip
    balance: float = 0.0  # highlighted words weigh (other words / highlighted words) ** balance

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", tuple(sorted(set(self.k))))
        for setting in fields(self):
            low, high, value = setting.metadata.get("low"), setting.metadata.get("high"), getattr(self, setting.name)
            for number in value if isinstance(value, tuple) else [value]:
                if low is not None and number is not None and not (low <= number <= high and math.isfinite(number)):
                    limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise UserError(f"{flag_name(setting.name)} must be {limits}, not {number}")


PRESETS: dict[str, dict[str, Any]] = {
    "laptop": {},
    "paper": {"encoder": "google/bigbird-roberta-base", "train_size": None, "lr": 2e-5, "epochs": 10, "patience": 5}
    | {"faithfulness": 0.5, "plausibility": 1.0, "balance": 1.0, "smoothing": 0.0}
    | {"layer_decay": 1.0, "unguided_lr": 1.0},
}
FOR_DATASET: dict[tuple[str, str], dict[str, Any]] = {  # what a data set changes in a preset
    ("toy", "laptop"): {"faithfulness": 1.0, "smoothing": 0.0},  # its labels are certain
    ("cose", "laptop"): {"epochs": 2, "lr": 2e-4},  # a row is five sequences
    ("movies", "laptop"): {"max_length": 4096, "batch_size": 8, "lr": 2e-4, "epochs": 1},  # few rows, and long
    ("movies", "paper"): {"max_length": 4096},
}


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, methods: list[str]) -> None:
    """A flag that is not given stays out of the parsed result, so that a preset or a saved run can fill it."""
    for setting in fields(Settings):
        if argument := dict(setting.metadata.get("argument", {})):
            laptop = " ".join(map(str, setting.default)) if isinstance(setting.default, tuple) else setting.default
            if setting.name in PRESETS["paper"]:
                argument["help"] += f" (laptop: {laptop}; paper: {PRESETS['paper'][setting.name] or 'all'})"
            elif laptop is not None and setting.name != "preset":
                argument["help"] += f" (default: {laptop})"
            if setting.name == "method":
                argument["choices"] = methods
            parser.add_argument(flag_name(setting.name), default=argparse.SUPPRESS, **argument)


def resolve(**given: Any) -> Settings:
    """Complete the given settings from the hardware and the preset."""
    device = pick_device(given.get("device", "auto"))
    preset = given.get("preset", "paper" if device.type == "cuda" else "laptop")
    dtype = given.get("dtype", "auto")
    if dtype == "auto":
        dtype = BF16 if has_bf16(device) else FP32
    given.update(preset=preset, device=str(device), dtype=dtype)
    for_dataset = FOR_DATASET.get((given.get("dataset", Settings.dataset), preset), {})
    return Settings(**PRESETS[preset] | for_dataset | given)


def pick_device(name: str) -> torch.device:
    try:
        best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        device = torch.device(best if name == "auto" else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} is not available here; try --device cpu") from error
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def release_memory(batches: int) -> None:
    """Each kernel that is kept pins a hole in glibc's heap: with T5, 25 MB a step. So we hand the holes back."""
    if batches % 25 == 0 and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def autocast(settings: Settings) -> torch.autocast:
    """Within this, matrix products run in the run's dtype. The weights stay in float32."""
    return torch.autocast(torch.device(settings.device).type, torch.bfloat16, enabled=settings.dtype == BF16)
