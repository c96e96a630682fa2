"""The run folder: all that a run writes, and all that is needed to load it again.

settings.json    format version, settings, the network's shape, the labels, the kind of input
tokenizer.json
model.pt         the weights that validated best
log.jsonl        a line for each step and each validation
checkpoint.pt    what --resume needs; there only until the run has finished
examples.html    a sample of the test rows, explained
metrics.json     written last, so it marks a finished run
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from baselines import METHODS
from batches import Row, Schema, encode
from data import DATASETS, users_path
from files import UserError, atomic, cause, reading
from formats import Example
from model import Encoder, EncoderConfig, load_encoder
from pte import Prompter, PtE
from refer import Method
from settings import Settings, flag_name, resolve
from t5 import T5, T5Config, load_t5
from tokenizer import Tokenizer, load_tokenizer, read_tokenizer

FORMAT = 2  # a change to what a folder holds needs a new number, and a migration in `describe`
SETTINGS, TOKENIZER, WEIGHTS, LOG = "settings.json", "tokenizer.json", "model.pt", "log.jsonl"
CHECKPOINT, STAGE, PAGE, METRICS = "checkpoint.pt", "stage.pt", "examples.html", "metrics.json"
FILES = (SETTINGS, TOKENIZER, WEIGHTS, LOG, CHECKPOINT, STAGE, METRICS)  # those that no output may replace
MAY_CHANGE = ("device", "dtype", "data_dir", "save_every", "batch_tokens")  # on resuming: these follow the machine
RESTORE = "restore it from a copy, or train again in another --out"


@dataclass(frozen=True)
class Run:
    model: Method
    tokenizer: Tokenizer
    labels: tuple[str, ...]

    @property
    def max_length(self) -> int:
        return self.model.settings.max_length or self.model.config.positions

    def encode(self, examples: Sequence[Example], source: str) -> list[Row]:
        for example in examples:
            self.model.schema.check(example, source)
        return [encode(example, self.tokenizer, self.max_length) for example in examples]


def assemble(network: Encoder | T5, schema: Schema, settings: Settings) -> Run:
    if isinstance(network, T5):
        schema = replace(schema, tokenizer=Prompter(schema.tokenizer.backend))
    return Run(METHODS[settings.method](network, schema, settings).to(settings.device), schema.tokenizer, schema.labels)


def new(settings: Settings, labels: tuple[str, ...], texts: int = 2, choices: int = 0) -> Run:
    """An untrained run, from public weights."""
    name, writes = settings.encoder, issubclass(METHODS[settings.method], PtE)
    network, tokenizer = load_t5(name) if writes else load_encoder(name, settings.max_length or 0), load_tokenizer(name)
    if tokenizer.backend.get_vocab_size() > network.config.vocab:
        raise UserError(f"{name}: the tokenizer has more pieces than the weights have rows")
    torch.manual_seed(settings.seed)
    return assemble(network, Schema(tokenizer, labels, texts, choices), settings)


def configure(**given: Any) -> Settings:
    """Complete the given settings from the method, then the preset. A flag that the method would ignore is refused."""
    method = METHODS[given.get("method", Settings.method)]
    for name, value in method.fixed.items():
        if given.get(name, value) != value:
            raise UserError(f"--method {given['method']} has no use for {flag_name(name)} {given[name]}; leave it out")
    return resolve(**method.defaults | method.fixed | given)


def short_name(dataset: str) -> str:
    return re.sub(r"[^\w-]+", "-", Path(dataset).name.partition(".")[0]) or "run"


def default_folder(dataset: str, method: str, resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one taken."""
    name = short_name(dataset) + ("" if method == "refer" else f"-{method}")

    def folder(number: int) -> Path:
        return Path("runs", name if number == 1 else f"{name}-{number}")

    free = next(n for n in count(1) if not folder(n).exists())
    return folder(max(1, free - 1) if resume else free)


def settings_for(folder: Path, resume: bool, given: dict[str, Any]) -> Settings:
    """The settings of a new run in `folder`, or of the one there that is to be resumed."""
    if given.get("dataset", "toy") not in DATASETS:  # so that the run finds its data from any working directory
        given = given | {"dataset": str(users_path(given["dataset"]).resolve())}
    if not (folder / SETTINGS).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is neither a run nor an empty folder; choose another --out")
        return configure(**given)
    if not resume:
        raise UserError(f"{folder} already holds a run; add --resume to go on with it, or choose another --out")
    saved = describe(folder).settings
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
        "encoder": asdict(run.model.config),
        "labels": run.labels,
        "inputs": {"texts": run.model.schema.texts, "choices": run.model.schema.choices},
    }
    folder.mkdir(parents=True, exist_ok=True)
    if not (resume and (folder / SETTINGS).exists()):
        with (folder / SETTINGS).open("x") as claim:  # "x": of two runs that start together, one stops here
            claim.write(json.dumps(description, indent=2) + "\n")
    with atomic(folder / TOKENIZER) as file:
        file.write(run.tokenizer.backend.to_str().encode())


class Description(NamedTuple):
    settings: Settings
    config: EncoderConfig | T5Config
    labels: tuple[str, ...]
    inputs: dict[str, int]


def describe(folder: Path) -> Description:
    if not (folder / SETTINGS).exists():
        raise UserError(f"{folder} is not a run: it has no {SETTINGS}; name a folder that train.py wrote")
    with reading(folder / SETTINGS, RESTORE):
        saved = json.loads((folder / SETTINGS).read_bytes())
        if saved["format"] == 1:  # it had four data sets, and pairs in all but one
            saved |= {"format": 2, "inputs": {"texts": 1 if saved["settings"]["dataset"] == "movies" else 2}}
        if saved["format"] != FORMAT:
            raise UserError(
                f"{folder} has format {saved['format']!r}, and this release reads up to {FORMAT}; upgrade it"
            )
        if (method := saved["settings"]["method"]) not in METHODS:
            raise UserError(f"{folder} was trained by --method {method}, which baselines.METHODS does not list")
        config = (T5Config if saved["encoder"]["family"] == "t5" else EncoderConfig)(**saved["encoder"])
        return Description(Settings(**saved["settings"]), config, tuple(saved["labels"]), saved["inputs"])


def rebuild(folder: Path, settings: Settings) -> Run:
    """The run's network, still without its weights."""
    _, config, labels, inputs = describe(folder)
    schema = Schema(read_tokenizer(folder / TOKENIZER, RESTORE), labels, **inputs)
    return assemble(T5(config) if isinstance(config, T5Config) else Encoder(config), schema, settings)


def load(folder: str | Path, device: str = "auto", dtype: str = "auto", k: Sequence[int] | None = None) -> Run:
    """A run with its best weights, ready to predict at its own k or these. It needs nothing from outside its folder."""
    folder, here = Path(folder).expanduser(), resolve(device=device, dtype=dtype)
    saved = describe(folder).settings
    run = rebuild(folder, replace(saved, device=here.device, dtype=here.dtype, k=tuple(k or saved.k)))
    if not (folder / METRICS).exists() and not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has no {WEIGHTS} yet; finish it with train.py --out {folder} --resume")
    load_weights(folder / WEIGHTS, run.model)
    return run


def load_weights(path: Path, model: Method) -> None:
    with reading(path, RESTORE):
        model.load_state_dict(load_tensors(path))
    model.eval()


def load_tensors(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)  # on CPU, so as not to hold GPU memory twice


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    try:
        with atomic(path) as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
        raise UserError(f"{path}: cannot be written ({cause(error)}); make room, then add --resume") from error
