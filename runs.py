"""The run folder: all that a run writes, and all that is needed to load it again.

docs/training.md lists its files.
"""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from huggingface_hub.utils import WeakFileLock

import pretrained
from aimle import ESTIMATORS
from baselines import METHODS
from data import DATASETS, users_path
from files import UserError, atomic, notice, reading, write_json, write_text
from formats import Dataset, ExactTokenizer, Example, Row, Rules, Schema, Shape, Tokenizer, encode
from formats.examples import LONGEST_TEXT
from hardware import ranks
from method import Method
from model import Encoder, EncoderConfig
from settings import COLUMNS, FP16, FP32, Settings, Size, flag_name, resolve
from t5 import T5, T5Config

FORMAT = 3  # a change to what a folder holds needs a new number, and a migration in `describe`
SETTINGS = "settings.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.pt"
SEEN = "seen.npz"  # the keys of the rows that it learnt from
LOG = "log.jsonl"
PAGE = "examples.html"
METRICS = "metrics.json"  # written last, so it marks a finished run
# These three are there only until then.
CHECKPOINT = "checkpoint.pt"
STAGE = "stage.pt"
LOCK = ".lock"
FILES = (SETTINGS, TOKENIZER, WEIGHTS, SEEN, LOG, CHECKPOINT, STAGE, METRICS)

# The settings that follow the machine, and so may differ on resuming.
MAY_CHANGE = ("device", "dtype", "data_dir", "save_every", "batch_tokens", "compile")
RESTORE = "restore it from a copy, or train again in another --out"


@dataclass(frozen=True)
class Run:
    model: Method
    tokenizer: Tokenizer
    labels: tuple[str, ...]

    def encode(self, examples: Sequence[Example], source: str) -> list[Row]:
        """Tokenize examples of the kind that the run reads, and say how many were too long."""
        shape = self.model.schema.shape
        for example in examples:
            if not shape.admits(example.shape):
                raise UserError(f"{source}: has {example.shape}, but the run reads {shape}")
            if max(map(len, example.texts + example.choices)) > LONGEST_TEXT:
                raise UserError(f"{source}: a text has over {LONGEST_TEXT:,} characters; split it")
        limit = self.model.settings.max_length or self.model.config.positions
        rows = [encode(example, self.tokenizer, limit) for example in examples]
        if truncated := sum(row.truncated for row in rows):
            notice(f"{source}: {truncated:,} of {len(rows):,} truncated to {limit} tokens")

        sample = rows[:: 1 + len(rows) // 1000]
        words = sum(len(row.gold) for row in sample)
        unknown = sum(
            len(set(row.tokens["word"][row.tokens["id"] == self.tokenizer.unknown]))
            for row in sample
        )
        if unknown > words / 5:
            notice(
                f"{source}: the encoder does not know {unknown / words:.0%} "
                "of the words; for other "
                "languages, train with --encoder google-bert/bert-base-multilingual-cased"
            )
        return rows

    def rules(self, flags: Mapping[str, Any] = frozendict()) -> Rules:
        """For the files that it is given to explain or to score."""
        reads_query = bool(self.model.schema.shape.choices)
        return replace(rules(self.model.settings, flags, self.labels), reads_query=reads_query)

    def require_labels(self, labels: tuple[str, ...], name: object) -> None:
        """Of a run that is to work beside another."""
        if self.labels != labels:
            raise UserError(
                f"{name}: has the labels {', '.join(self.labels)}, not {', '.join(labels)}"
            )


# Making a run -------------------------------------------------------------------------------------


def configure(**given: Any) -> Settings:
    """Complete the given settings from the method, then the preset.

    A flag that the method would ignore is refused.
    """
    for name, known in (("method", METHODS), ("estimator", ESTIMATORS)):
        if name in given and given[name] not in known:
            raise UserError(f"--{name} must be one of {', '.join(known)}, not {given[name]}")
    if given.get("classifier"):
        given.setdefault("method", "fitted")
    method = METHODS[given.get("method", Settings.method)]
    for name, value in method.fixed.items():
        if given.get(name, value) != value:
            raise UserError(
                f"--method {given['method']} has no use for {flag_name(name)} {given[name]}; "
                "leave it out"
            )
    settings = resolve(**{**method.defaults, **method.fixed, **given})
    settings = in_safe_dtype(settings, given.get("dtype"))
    if settings.classifier and not method.takes_classifier:
        raise UserError(
            f"--method {settings.method} trains a classifier of its own; "
            "with --classifier, leave it out or use l2e"
        )
    if settings.classifier and settings.encoder != settings.classifier:
        raise UserError("--classifier brings its own encoder; leave out --encoder")
    if settings.teacher != Settings.teacher and not method.has_teacher:
        raise UserError("--teacher is for --method l2e")
    if settings.highlights != 1 and not settings.plausibility:
        raise UserError("--highlights does nothing while --plausibility is 0; leave it out")
    if settings.effect not in (0, Settings.effect) and not settings.faithfulness:
        raise UserError("--effect does nothing while --faithfulness is 0; leave it out")
    if settings.estimator not in ("aimle", "none") and not settings.faithfulness:
        raise UserError("--estimator does nothing while --faithfulness is 0; leave it out")
    return settings


def in_safe_dtype(settings: Settings, asked: str | None) -> Settings:
    """T5 overflows float16, and IMLE's fixed step cannot follow a loss that is being scaled."""
    needs_range = METHODS[settings.method].writes or settings.estimator == "imle"
    if settings.dtype != FP16 or not needs_range:
        return settings
    if asked == FP16:
        raise UserError("T5 and --estimator imle cannot run in float16; use --dtype float32")
    return replace(settings, dtype=FP32)


def new(settings: Settings, labels: tuple[str, ...], texts: int = 2, choices: int = 0) -> Run:
    """An untrained run, from public weights."""
    name = settings.encoder
    shape = Shape(texts, choices)
    if settings.classifier and choices:
        raise UserError(f"{settings.dataset}: has {shape}; a classifier reads 1 text or 2")
    if texts + bool(choices) > 2:
        raise UserError(f"{settings.dataset}: has {shape}; a run reads two things at most")
    network: Encoder | T5
    if METHODS[settings.method].writes:
        network = pretrained.load_t5(name)
    else:
        network = pretrained.load_encoder(name, settings.max_length or 0)
        if settings.classifier and network.config.sparse:
            raise UserError(f"{name}: cannot read {settings.max_length} tokens; lower --max-length")
    tokenizer = pretrained.load_tokenizer(name, tokenizer_for(settings))
    if tokenizer.backend.get_vocab_size() > network.config.vocab:
        raise UserError(f"{name}: the tokenizer has more pieces than the weights have rows")
    torch.manual_seed(settings.seed)
    run = assemble(network, Schema(tokenizer, labels, shape), settings)
    if settings.classifier:
        pretrained.load_head(run.model.task.head, run.model.config, name)
    return run


def tokenizer_for(settings: Settings) -> type[Tokenizer]:
    return ExactTokenizer if settings.classifier else Tokenizer


def assemble(network: Encoder | T5, schema: Schema, settings: Settings) -> Run:
    model = METHODS[settings.method](network, schema, settings)
    if settings.classifier:
        model.task.head = pretrained.make_head(model.config, len(schema.labels))
    return Run(model.to(settings.device), model.schema.tokenizer, schema.labels)


# Its folder ---------------------------------------------------------------------------------------


def default_folder(given: dict[str, Any], resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one taken."""
    stem = Path(given.get("dataset", Settings.dataset)).name.partition(".")[0]
    name = re.sub(r"[^\w-]+", "-", stem or "run")
    if given.get("method", Settings.method) != Settings.method:
        name += "-" + given["method"]
    last = free = Path("runs", name)
    number = 1
    while free.exists():
        number += 1
        last = free
        free = Path("runs", f"{name}-{number}")
    return last if resume else free


def settings_for(folder: Path, resume: bool, given: dict[str, Any]) -> Settings:
    """The settings of a new run in `folder`, or of the one there that is to be resumed."""
    if given.get("dataset", "toy") not in DATASETS:  # to find it from any working directory
        given = given | {"dataset": str(users_path(given["dataset"]).resolve())}
    if not is_run(folder):
        others = [p for p in folder.glob("*") if p.name != LOCK and p.suffix != ".partial"]
        if others or folder.is_file():
            raise UserError(
                f"{folder} exists and is neither a run nor an empty folder; choose another --out"
            )
        return configure(**given)
    if not resume:
        raise UserError(
            f"{folder} already holds a run; add --resume to go on with it, or choose another --out"
        )

    saved = asdict(describe(folder)[0])
    if given.get("device", saved["device"]) != saved["device"]:
        saved["dtype"] = "auto"  # the old one may be slow here
    settings = configure(**saved | given)
    for name in given:
        if name not in MAY_CHANGE and saved[name] != getattr(settings, name):
            raise UserError(
                f"{folder} was started with {flag_name(name)} {saved[name]}, not {given[name]}; "
                "leave it out to resume"
            )
    return settings if "batch_tokens" in given else within_memory(settings)


def within_memory(settings: Settings) -> Settings:
    """The gpu preset fills the card that the run began on, and this device may be smaller."""
    if settings.preset != "gpu":
        return settings
    fits = resolve(preset="gpu", device=settings.device).batch_tokens
    return replace(settings, batch_tokens=min(settings.batch_tokens, fits))


@contextmanager
def claim(folder: Path, run: Run, dataset: Dataset, resume: bool) -> Iterator[None]:
    """Within this, the folder describes the run, and no other job can train in it."""
    ranks.wait()  # every process has seen the folder as it was
    with ExitStack() as held:
        if ranks.MAIN:
            folder.mkdir(parents=True, exist_ok=True)
            try:  # a killed job's lock goes with it
                held.enter_context(WeakFileLock(folder / LOCK, timeout=0.5))
            except TimeoutError as error:
                raise UserError(
                    f"{folder} is in use by another train.py; stop it, or change --out"
                ) from error
            settings = asdict(run.model.settings)
            settings_for(folder, resume and not finished(folder), settings)  # had one come first?
            for leftover in folder.glob("*.partial"):  # from a kill in the middle of a write
                leftover.unlink()
            if not (folder / CHECKPOINT).exists():
                description = {
                    "format": FORMAT,
                    "settings": settings,
                    "encoder": asdict(run.model.config),
                    "labels": run.labels,
                    "shape": run.model.schema.shape,
                }
                write_json(folder / SETTINGS, description)
                write_text(folder / TOKENIZER, run.tokenizer.source)
                remember(folder, dataset)
        yield


def remember(folder: Path, dataset: Dataset) -> None:
    """So that no figure comes from a row that the run learnt from, whatever becomes of its file."""
    tested = {example.key for example in dataset.test or ()}
    train = [example.key for example in dataset.train]
    val = list({example.key for example in dataset.val} - tested)
    with atomic(folder / SEEN) as file:
        np.savez(file, train=np.array(train, np.int64), val=np.array(val, np.int64))


def save_threshold(folder: Path, threshold: float) -> None:
    saved = json.loads((folder / SETTINGS).read_bytes())
    saved["settings"]["threshold"] = threshold
    write_json(folder / SETTINGS, saved)


def seen(folder: Path, *splits: str) -> set[int]:
    """The keys of its "train" rows, and of its "val" rows. Formats 1 and 2 did not keep them."""
    if not is_run(folder) or describe(folder)[0].old_labels:
        return set()
    with reading(folder / SEEN, RESTORE), np.load(folder / SEEN) as keys:
        return {*keys[split].tolist() for split in splits}


def rules(
    settings: Settings, flags: Mapping[str, Any] = frozendict(), labels: tuple[str, ...] = ()
) -> Rules:
    """How a run reads files. A column that `flags` names must be there, and its own may be."""
    settings = replace(settings, **{name: flags[name] for name in COLUMNS if name in flags})
    required = [*np.ravel(flags[name]).tolist() for name in COLUMNS if flags.get(name)]
    columns = {name: getattr(settings, name) for name in COLUMNS}
    classes = labels if settings.classifier else ()
    return Rules(settings.old_labels, settings.seed, classes, tuple(required), **columns)


def is_run(folder: Path) -> bool:
    return (folder / SETTINGS).exists()


def finished(folder: Path) -> bool:
    return (folder / METRICS).exists()


def tidy(folder: Path) -> None:
    for name in (CHECKPOINT, STAGE, LOCK):
        with suppress(OSError):  # a finished run may be read-only
            (folder / name).unlink()


# Loading it ---------------------------------------------------------------------------------------


def describe(folder: Path) -> tuple[Settings, dict[str, Any]]:
    """A run's settings, and all of its settings.json in today's format."""
    if not is_run(folder):
        raise UserError(
            f"{folder} is not a run: it has no {SETTINGS}; name a folder that train.py wrote, "
            "or for a classifier, add an --explainer"
        )
    with reading(folder / SETTINGS, RESTORE):
        saved = json.loads((folder / SETTINGS).read_bytes())
        if saved["format"] not in range(1, FORMAT + 1):
            raise UserError(
                f"{folder} has format {saved['format']!r}, and this release reads {FORMAT}; "
                "upgrade it"
            )
        settings = Settings(**saved["settings"])
        if saved["format"] < 3:
            settings = replace(settings, old_labels=saved["labels"], effect=0.0)
        if saved["format"] == 1:  # it had four data sets, and pairs in all but one
            saved["shape"] = (1 if settings.dataset == "movies" else 2, 0)
    if settings.method not in METHODS:
        raise UserError(
            f"{folder} was trained by --method {settings.method}, "
            "which baselines.METHODS does not list"
        )
    return settings, saved


def rebuild(folder: Path, settings: Settings) -> Run:
    """The run's network, still without its weights."""
    saved = describe(folder)[1]
    with reading(folder / TOKENIZER, RESTORE):
        tokenizer = tokenizer_for(settings)((folder / TOKENIZER).read_text())
    with reading(folder / SETTINGS, RESTORE):
        schema = Schema(tokenizer, tuple(saved["labels"]), Shape(*saved["shape"]))
        config = saved["encoder"]
        writes = METHODS[settings.method].writes
        network = T5(T5Config(**config)) if writes else Encoder(EncoderConfig(**config))
    return assemble(network, schema, settings)


def load(
    folder: str | Path,
    device: str = "auto",
    dtype: str = "auto",
    k: Sequence[Size] | None = None,
    or_classifier: bool = False,  # whether `folder` may instead be a classifier's, or its hub name
) -> Run:
    """A run with its best weights, ready to predict at its own k or these.

    It needs nothing from outside its folder.
    """
    folder = Path(folder).expanduser()
    here = resolve(device=device, dtype=dtype)
    ks = tuple(size for size in k or () if isinstance(size, int))
    if or_classifier and not is_run(folder):
        name = folder.as_posix()
        settings = replace(here, method="plain", classifier=name, encoder=name, k=ks or here.k)
        return new(settings, pretrained.class_names(name), texts=0)

    saved = describe(folder)[0]
    settings = replace(saved, device=here.device, dtype=here.dtype, compile=False, k=ks or saved.k)
    run = rebuild(folder, within_memory(in_safe_dtype(settings, dtype)))
    if not finished(folder):
        notice(f"{folder} has not finished; train.py --out {folder} --resume goes on with it")
    load_weights(folder / WEIGHTS, run.model)
    return run


def load_weights(path: Path, model: Method, remedy: str = RESTORE) -> dict[str, Any]:
    """Returns the rest of a checkpoint. It is read on CPU, so as not to hold GPU memory twice."""
    with reading(path, remedy):
        with zipfile.ZipFile(path) as archive:  # torch checks none of the checksums that it writes
            if archive.testzip():
                raise ValueError("its checksum is wrong")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        model.eval().load_state_dict(saved.pop("model", saved))
    return saved
