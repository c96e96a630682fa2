"""Every setting of a run, declared once: its default, its limits, and the flag that sets it."""

import argparse
import math
from dataclasses import dataclass, field, fields
from typing import Any

from aimle import ESTIMATORS
from data import DATASETS
from files import UserError
from hardware import has_bf16, pick_device

BF16, FP32 = "bfloat16", "float32"
MINILM, BIGBIRD = "sentence-transformers/all-MiniLM-L6-v2", "google/bigbird-roberta-base"


def setting(default: Any, text: str = "", low: float | None = None, high: float = math.inf, **more: Any) -> Any:
    """With a `text` it gets a flag. `low` and `high` bound it, `paper` is that preset's value, the rest argparse's."""
    metadata = {"low": low, "high": high, "paper": more.pop("paper", default)}
    kind = {} if default is False else {"type": str if default is None else type(default)}
    return field(default=default, metadata=metadata | {"flag": kind | more | {"help": text}})


@dataclass(frozen=True)
class Settings:
    """The defaults are the laptop preset, chosen on validation data. experiments/tune.py tries others."""

    dataset: str = setting("toy", f"a file, a folder, or one of {', '.join(DATASETS)}; toy is synthetic")
    method: str = setting("refer", "how to train")  # one of baselines.METHODS
    preset: str = setting("laptop", "a set of defaults: paper on CUDA, laptop elsewhere", choices=["laptop", "paper"])
    encoder: str = setting(MINILM, "hub name or folder: BERT, RoBERTa, BigBird or T5", paper=BIGBIRD)
    data_dir: str | None = setting(None, "where data is kept (default: $REFER_DATA, else ~/.cache/nanorefer)")

    faithfulness: float = setting(0.8, "weight of the sufficiency and comprehensiveness losses", 0, paper=0.5)
    plausibility: float = setting(2.0, "weight of the loss against human highlights", 0, paper=1.0)
    k: tuple[int, ...] = setting((50,), "the rationale's size in percent of the words", 1, 100, type=int, nargs="+")
    estimator: str = setting("aimle", "the gradient through top-k", choices=list(ESTIMATORS))
    highlights: float = setting(1.0, "the share of the training rows that keep their human highlights", 0, 1)

    epochs: int = setting(4, "passes over the training rows", 1, paper=10)
    max_steps: int | None = setting(None, "train for no more steps than this", 1, type=int)
    batch_size: int = setting(32, "examples a step", 1)
    batch_tokens: int = setting(4096, "tokens in memory at once; a larger step accumulates its gradient", 1)
    lr: float = setting(4e-4, "peak learning rate", 1e-12, paper=2e-5)
    train_size: int | None = setting(10_000, "train on a seeded sample of at most this many rows", 1, paper=None)
    eval_size: int | None = setting(None, "use at most this many validation and test rows", 1, type=int)
    max_length: int | None = setting(None, "cut to this many tokens (default: the encoder's)", 8, 16_384, type=int)
    seed: int = setting(0, "for the new weights, the sample, the order and the noise", 0, 2**31)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps")
    dtype: str = setting("auto", "bfloat16 where the hardware has it", choices=["auto", BF16, FP32])
    compile: bool = setting(False, "compile the encoder's layers; meant for CUDA", action="store_true")
    save_every: int = setting(500, "steps between checkpoints; each validation writes one too", 1)

    # These have no flag: edit them here, or pass them to `resolve`. A new one needs `setting` too.
    patience: int = setting(2, paper=5)  # stop after this many validations in a row with no new best
    layer_decay: float = setting(0.75, paper=1.0)  # each layer learns this much slower than the one above it
    unguided_lr: float = setting(0.25, paper=1.0)  # the extractor's share of lr with no highlights: AIMLE is noisy
    smoothing: float = setting(0.1, paper=0.0)  # of the labels: on few rows the task model grows overconfident
    dropout: float = setting(0.1)
    noise: float = setting(0.5)  # scale of AIMLE's Gumbel noise
    target: float = setting(4.0)  # the words in every 20 that AIMLE's step should flip
    balance: float = setting(0.0, paper=1.0)  # highlighted words weigh (other words / highlighted words) ** balance

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", tuple(sorted(set(self.k))))
        for each in fields(self):
            low, high, value = each.metadata["low"], each.metadata["high"], getattr(self, each.name)
            for number in value if isinstance(value, tuple) else [value]:
                if low is not None and number is not None and not (low <= number <= high and math.isfinite(number)):
                    limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise UserError(f"{flag_name(each.name)} must be {limits}, not {number}")


PRESETS = {"laptop": {}, "paper": {each.name: each.metadata["paper"] for each in fields(Settings)}}
FOR_DATASET: dict[tuple[str, str], dict[str, Any]] = {  # what a data set changes in a preset
    ("toy", "laptop"): {"faithfulness": 1.0, "smoothing": 0.0},  # its labels are certain
    ("cose", "laptop"): {"epochs": 2, "lr": 2e-4},  # a row is five sequences
    ("movies", "laptop"): {"max_length": 4096, "batch_size": 8, "lr": 2e-4, "epochs": 1},  # few rows, and long
    ("movies", "paper"): {"max_length": 4096},
}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, methods: list[str]) -> None:
    """A flag that is not given stays out of the parsed result, so that a preset or a saved run can fill it."""
    for each in fields(Settings):
        flag, laptop, paper = each.metadata["flag"].copy(), each.default, each.metadata["paper"]
        if flag["help"]:
            if paper != laptop:
                flag["help"] += f" (laptop: {laptop}; paper: {paper or 'all'})"
            elif laptop is not None and each.name != "preset":
                flag["help"] += f" (default: {laptop[0] if isinstance(laptop, tuple) else laptop})"
            choices = {"choices": methods} if each.name == "method" else {}
            parser.add_argument(flag_name(each.name), default=argparse.SUPPRESS, **flag | choices)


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
