"""Every setting of a run, declared once: its default, its limits, and the flag that sets it."""

import argparse
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from files import UserError
lazy import hardware
lazy from hardware import ranks

BF16 = "bfloat16"
FP16 = "float16"
FP32 = "float32"
DTYPES = ("auto", BF16, FP16, FP32)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BIGBIRD = "google/bigbird-roberta-base"
COLUMNS = ("text_column", "label_column", "highlight_column", "id_column")
AUTO = "auto"  # as a k: each text gets as many words as it needs
IG_STEPS = 50  # of integrated gradients
CUTS = 500  # that lime and shap try on a text

type Size = int | str  # of a rationale: a percent of the words, or AUTO

# For --help, which must not wait for torch. A fork's own are accepted without being named here.
DATASET_NAMES = "a file, a folder, toy (synthetic), esnli-small, esnli, cose, movies or hatexplain"
METHOD_NAMES = """refer, refer-paper, unirex-dlm, unirex-slm, sgt, fresh, a2r, plain, fitted, l2e,
    judge, pte or etp; with --classifier, fitted"""
ENCODER_NAMES = "hub name or folder: BERT, DistilBERT, RoBERTa, XLM-R, BigBird or T5"
ESTIMATOR_NAMES = "the gradient through top-k: aimle, imle, ste or none"


def setting(
    default: Any, text: str = "", low: float | None = None, high: float = math.inf, **more: Any
) -> Any:
    """With a `text` it gets a flag. `low` and `high` bound it.

    `paper=` is its value in that preset, and any other keyword goes to argparse.
    """
    paper = more.pop("paper", default)
    metadata = {"text": text, "limits": (low, high), "paper": paper, "options": more}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """The defaults are the laptop preset, chosen on validation rows by experiments/tune.py."""

    dataset: str = setting("toy", DATASET_NAMES)
    method: str = setting("refer", METHOD_NAMES)
    preset: str = setting(
        "laptop", "a set of defaults; on CUDA, gpu", choices=["laptop", "gpu", "paper"]
    )
    encoder: str = setting(MINILM, ENCODER_NAMES, paper=BIGBIRD)
    classifier: str = setting("", "hub name or folder of a trained one, to explain as it is")
    data_dir: str | None = setting(None, "where data is kept: $REFER_DATA or ~/.cache/nanorefer")
    text_column: tuple[str, ...] = setting((), "a file's column of texts, or two", nargs="+")
    label_column: str = setting("", "its column of labels")
    highlight_column: tuple[str, ...] = setting((), "of highlights: one, or one a text", nargs="+")
    id_column: str = setting("", "of the rows' ids")

    faithfulness: float = setting(0.8, "weight of sufficiency and comprehensiveness", 0, paper=0.5)
    plausibility: float = setting(2.0, "weight of the loss against human highlights", 0, paper=1.0)
    effect: float = setting(4.0, "weight, within faithfulness, of predicting what cuts do", 0)
    k: tuple[int, ...] = setting(
        (50,), "the rationale's size, in percent of the words", 1, 100, type=int, nargs="+"
    )
    estimator: str = setting("aimle", ESTIMATOR_NAMES)
    teacher: str = setting(
        "loo", "the explainer that l2e copies", choices=["loo", "gate", "gxi", "ig", "lime", "shap"]
    )
    highlights: float = setting(1.0, "the share of training rows that keep their highlight", 0, 1)

    epochs: int = setting(4, "passes over the training rows", 1, paper=10)
    max_steps: int | None = setting(None, "train for no more steps than this", 1, type=int)
    batch_size: int = setting(32, "examples a step", 1)
    batch_tokens: int = setting(4096, "tokens in memory at once; a larger step runs in parts", 1)
    lr: float = setting(4e-4, "peak learning rate", 1e-12, paper=2e-5)
    train_size: int | None = setting(10_000, "train on at most this many rows", 1, paper=None)
    eval_size: int | None = setting(None, "at most this many validation and test rows", 1, type=int)
    max_length: int | None = setting(
        None, "cut to this many tokens (default: the encoder's)", 8, 16_384, type=int
    )
    seed: int = setting(0, "for the new weights, the sample, the order and the noise", 0, 2**31)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps")
    dtype: str = setting("auto", "16 bits where the hardware has them", choices=DTYPES)
    compile: bool = setting(False, "compile the encoder's layers, for CUDA", action="store_true")
    save_every: int | None = setting(
        None, "save each epoch and every so many steps (default: every few minutes)", 1, type=int
    )

    # These have no flag: edit them here, or pass them to `resolve`. A new one needs `setting` too.
    patience: int = setting(2, paper=5)  # stop after so many validations in a row with no new best
    layer_decay: float = setting(0.75, paper=1.0)  # a layer's share of the lr of the one above it
    head_lr: float = setting(1.0)  # a head's multiple of lr
    unguided_lr: float = setting(0.25, paper=1.0)  # the extractor's share of lr with AIMLE alone
    smoothing: float = setting(0.1, paper=0.0)  # of the labels: few rows breed overconfidence
    dropout: float = setting(0.1)
    noise: float = setting(0.5)  # the scale of AIMLE's Gumbel noise
    target: float = setting(4.0)  # the words in every 20 that AIMLE's step should flip
    balance: float = setting(0.0, paper=1.0)  # see refer.plausibility_loss
    threshold: float | None = setting(None)  # of --k auto: chosen once the run has trained
    old_labels: tuple[str, ...] = setting(())  # only in a run of format 1 or 2: see formats.Rules

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", tuple(sorted(set(self.k))))
        for name in ("text_column", "highlight_column", "old_labels"):  # flags and JSON give lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for each in fields(self):
            low, high = each.metadata["limits"]
            value = getattr(self, each.name)
            if low is None or value is None:
                continue
            for number in value if isinstance(value, tuple) else [value]:
                if not (low <= number <= high and math.isfinite(number)):
                    limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise UserError(f"{flag_name(each.name)} must be {limits}, not {number}")


PAPER = frozendict({each.name: each.metadata["paper"] for each in fields(Settings)})
# The laptop's recipe on the paper's encoder. It aims at a quarter of an hour, and is not yet timed.
GPU = frozendict(encoder=BIGBIRD, lr=1e-4, layer_decay=0.9, epochs=3, train_size=50_000)
# The toy's labels are certain, so nothing need hold it back, and 130 small steps learn them.
TOY = frozendict(
    epochs=1,
    train_size=1040,
    batch_size=8,
    lr=1e-4,
    layer_decay=1.0,
    faithfulness=0.2,
    smoothing=0.0,
    dropout=0.0,
)
PRESETS: dict[str, Any] = {"laptop": {}, "gpu": GPU, "paper": PAPER}
FOR_DATASET: dict[tuple[str, str], Any] = {  # what a data set changes in a preset
    ("toy", "laptop"): TOY,
    ("cose", "laptop"): {"epochs": 2, "lr": 2e-4},  # a row is five sequences
    ("movies", "laptop"): {"max_length": 4096, "batch_size": 8, "lr": 2e-4, "epochs": 1},
    ("hatexplain", "laptop"): {"train_size": None, "epochs": 2},
    ("esnli", "gpu"): {"train_size": None, "epochs": 1, "batch_size": 256},
    ("movies", "gpu"): {"max_length": 4096, "batch_size": 8, "lr": 5e-5},
    ("movies", "paper"): {"max_length": 4096},
}
# What --classifier changes in any preset. Its encoder is mostly larger than MiniLM.
FOR_CLASSIFIER = frozendict(
    lr=2e-4, head_lr=8.0, epochs=2, batch_size=16, dropout=0.0, max_length=None
)


def resolve(**given: Any) -> Settings:
    """Complete the given settings from the hardware and the preset."""
    device = hardware.pick_device(given.get("device", "auto"))
    given["device"] = str(device)
    if given.get("dtype", "auto") == "auto":
        given["dtype"] = hardware.fastest_dtype(device)
    dataset = given.get("dataset", Settings.dataset)
    usual = "gpu" if device.type == "cuda" and dataset != "toy" else "laptop"
    preset = given.setdefault("preset", usual)

    defaults = {**PRESETS[preset], **FOR_DATASET.get((dataset, preset), {})}
    if given.get("classifier"):
        defaults |= dict(FOR_CLASSIFIER, encoder=given["classifier"])
    if preset == "gpu":  # each card gets a whole batch, in as few parts as it can hold
        defaults["batch_size"] = defaults.get("batch_size", Settings.batch_size) * ranks.WORLD
        if device.type == "cuda":
            defaults["batch_tokens"] = hardware.tokens_that_fit(device)
    return Settings(**defaults | given)


def in_order(sizes: Iterable[Size]) -> tuple[Size, ...]:
    """Each once: the percents from the smallest up, and then AUTO."""
    return tuple(sorted(set(sizes), key=lambda size: math.inf if size == AUTO else size))


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def add_flag(parser: argparse.ArgumentParser, name: str) -> None:
    """If it is not given it stays out of the parsed result, for a preset or a run to fill in."""
    each = Settings.__dataclass_fields__[name]
    text = each.metadata["text"]
    values = {preset: changes.get(name, each.default) for preset, changes in PRESETS.items()}
    if len(set(values.values())) > 1:
        listed = (f"{preset}: {value or 'all'}" for preset, value in values.items())
        text += f" ({'; '.join(listed)})"
    elif each.default:
        text += f" (default: {str(each.default).strip('(,)')})"
    options = each.metadata["options"]
    if type(each.default) in (int, float):
        options = {"type": type(each.default)} | options
    parser.add_argument(flag_name(name), default=argparse.SUPPRESS, help=text, **options)


def parse_flags(description: str | None, argv: list[str] | None) -> dict[str, Any]:
    """train.py's."""
    parser = make_parser(description)
    for each in fields(Settings):
        if each.metadata["text"]:
            add_flag(parser, each.name)
    parser.add_argument("--out", type=Path, help="the run folder (default: a new one under runs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    return vars(parser.parse_args(argv))
