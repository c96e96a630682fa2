"""The run folder: all that a run writes, and all that is needed to load it again. docs/training.md lists its files."""

import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

import ranks
from baselines import METHODS
from batches import Row, Schema, encode
from data import DATASETS, users_path
from files import UserError, atomic, notice, reading, write_json, write_text
from formats import Example, Shape
from hub import load_encoder, load_t5
from method import Method
from model import Encoder, EncoderConfig
from pte import Prompter
from settings import Settings, flag_name, resolve
from t5 import T5, T5Config
from tokenizer import Tokenizer, load_tokenizer, read_tokenizer

FORMAT = 2  # a change to what a folder holds needs a new number, and a migration in `describe`
SETTINGS, TOKENIZER, WEIGHTS, LOG, PAGE = "settings.json", "tokenizer.json", "model.pt", "log.jsonl", "examples.html"
CHECKPOINT, STAGE, LOCK = "checkpoint.pt", "stage.pt", ".lock"  # there only until the run has finished
METRICS = "metrics.json"  # written last, so it marks a finished run
FILES = (SETTINGS, TOKENIZER, WEIGHTS, LOG, CHECKPOINT, STAGE, METRICS)  # those that no output may replace
MAY_CHANGE = ("device", "dtype", "data_dir", "save_every", "batch_tokens", "compile")  # these follow the machine
RESTORE = "restore it from a copy, or train again in another --out"


@dataclass(frozen=True)
class Run:
    model: Method
    tokenizer: Tokenizer
    labels: tuple[str, ...]

    def encode(self, examples: Sequence[Example], source: str) -> list[Row]:
        """Tokenize examples of the kind that the run reads, and say how many were too long."""
        shape, limit = self.model.schema.shape, self.model.settings.max_length or self.model.config.positions
        if other := next((example.shape for example in examples if example.shape != shape), None):
            raise UserError(f"{source}: has {other}, but the run reads {shape}")
        rows = [encode(example, self.tokenizer, limit) for example in examples]
        if truncated := sum(row.truncated for row in rows):
            notice(f"{source}: {truncated:,} of {len(rows):,} truncated to {limit} tokens")
        return rows


def assemble(network: Encoder | T5, schema: Schema, settings: Settings) -> Run:
    if isinstance(network, T5):
        schema = replace(schema, tokenizer=Prompter(schema.tokenizer.source))
    return Run(METHODS[settings.method](network, schema, settings).to(settings.device), schema.tokenizer, schema.labels)


def new(settings: Settings, labels: tuple[str, ...], texts: int = 2, choices: int = 0) -> Run:
    """An untrained run, from public weights."""
    name, writes = settings.encoder, METHODS[settings.method].writes
    if texts + bool(choices) > 2:
        raise UserError(f"{settings.dataset}: has {Shape(texts, choices)}; a run reads two things at most")
    network, tokenizer = load_t5(name) if writes else load_encoder(name, settings.max_length or 0), load_tokenizer(name)
    if tokenizer.backend.get_vocab_size() > network.config.vocab:
        raise UserError(f"{name}: the tokenizer has more pieces than the weights have rows")
    torch.manual_seed(settings.seed)
    return assemble(network, Schema(tokenizer, labels, Shape(texts, choices)), settings)


def configure(**given: Any) -> Settings:
    """Complete the given settings from the method, then the preset. A flag that the method would ignore is refused."""
    method = METHODS[given.get("method", Settings.method)]
    for name, value in method.fixed.items():
        if given.get(name, value) != value:
            raise UserError(f"--method {given['method']} has no use for {flag_name(name)} {given[name]}; leave it out")
    settings = resolve(**method.defaults | method.fixed | given)
    for name, weight in (("highlights", "plausibility"), ("estimator", "faithfulness")):
        if not getattr(settings, weight) and getattr(settings, name) not in (getattr(Settings, name), "none"):
            raise UserError(f"{flag_name(name)} does nothing while {flag_name(weight)} is 0; leave it out")
    return settings


def default_folder(dataset: str, method: str, resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2, ...; to resume, the last one taken."""
    name = re.sub(r"[^\w-]+", "-", Path(dataset).name.partition(".")[0] or "run") + f"-{method}" * (method != "refer")
    free = next(n for n in count(1) if not Path("runs", name + f"-{n}" * (n > 1)).exists())
    number = free - 1 if resume else free
    return Path("runs", f"{name}-{number}" if number > 1 else name)


def settings_for(folder: Path, resume: bool, given: dict[str, Any]) -> Settings:
    """The settings of a new run in `folder`, or of the one there that is to be resumed."""
    if given.get("dataset", "toy") not in DATASETS:  # so that the run finds its data from any working directory
        given = given | {"dataset": str(users_path(given["dataset"]).resolve())}
    if not (folder / SETTINGS).exists():
        if folder.is_file() or any(not re.fullmatch(r"\.lock|.*\.partial", path.name) for path in folder.glob("*")):
            raise UserError(f"{folder} exists and is neither a run nor an empty folder; choose another --out")
        return configure(**given)
    if not resume:
        raise UserError(f"{folder} already holds a run; add --resume to go on with it, or choose another --out")
    saved = describe(folder)[0]
    moved = given.get("device", saved.device) != saved.device  # then the old dtype may be a slow one
    settings = configure(**asdict(saved) | {"dtype": "auto" if moved else saved.dtype} | given)
    for name in given:
        if name not in MAY_CHANGE and (was := getattr(saved, name)) != (now := getattr(settings, name)):
            raise UserError(f"{folder} was started with {flag_name(name)} {was}, not {now}; leave it out to resume")
    return settings


@contextmanager
def claim(folder: Path, run: Run, resume: bool) -> Iterator[None]:
    """Within this, the folder describes the run, and no other job can train in it. A killed job's lock goes with it."""
    from huggingface_hub.utils import WeakFileLock  # slow to import

    ranks.gather([])  # every rank has seen the folder as it was
    with ExitStack() as held:
        if ranks.MAIN:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(WeakFileLock(folder / LOCK, timeout=0.5))
            except TimeoutError as error:
                raise UserError(f"{folder} is in use by another train.py; stop it, or change --out") from error
            settings = asdict(run.model.settings)
            settings_for(folder, resume and not (folder / METRICS).exists(), settings)  # another may have come first
            for leftover in folder.glob("*.partial"):  # from a kill in the middle of a write
                leftover.unlink()
            if not (folder / CHECKPOINT).exists():
                network = {"encoder": asdict(run.model.config), "labels": run.labels, "shape": run.model.schema.shape}
                write_json(folder / SETTINGS, {"format": FORMAT, "settings": settings} | network)
                write_text(folder / TOKENIZER, run.tokenizer.source)
        yield


def tidy(folder: Path) -> None:
    for name in (CHECKPOINT, STAGE, LOCK):
        with suppress(OSError):  # a finished run may be read-only
            (folder / name).unlink()


def describe(folder: Path) -> tuple[Settings, dict[str, Any]]:
    """A run's settings, and all of its settings.json in today's format."""
    if not (folder / SETTINGS).exists():
        raise UserError(f"{folder} is not a run: it has no {SETTINGS}; name a folder that train.py wrote")
    with reading(folder / SETTINGS, RESTORE):
        saved = json.loads((folder / SETTINGS).read_bytes())
        if saved["format"] == 1:  # it had four data sets, and pairs in all but one
            saved |= {"format": 2, "shape": (1 if saved["settings"]["dataset"] == "movies" else 2, 0)}
        if saved["format"] != FORMAT:
            raise UserError(f"{folder} has format {saved['format']!r}, and this release reads {FORMAT}; upgrade it")
        if (method := saved["settings"]["method"]) not in METHODS:
            raise UserError(f"{folder} was trained by --method {method}, which baselines.METHODS does not list")
        return Settings(**saved["settings"]), saved


def rebuild(folder: Path, settings: Settings) -> Run:
    """The run's network, still without its weights."""
    saved, tokenizer = describe(folder)[1], read_tokenizer(folder / TOKENIZER, RESTORE)
    with reading(folder / SETTINGS, RESTORE):
        config, schema = saved["encoder"], Schema(tokenizer, tuple(saved["labels"]), Shape(*saved["shape"]))
        network = T5(T5Config(**config)) if config["family"] == "t5" else Encoder(EncoderConfig(**config))
    return assemble(network, schema, settings)


def load(folder: str | Path, device: str = "auto", dtype: str = "auto", k: Sequence[int] | None = None) -> Run:
    """A run with its best weights, ready to predict at its own k or these. It needs nothing from outside its folder."""
    folder, here = Path(folder).expanduser(), resolve(device=device, dtype=dtype)
    saved = describe(folder)[0]
    run = rebuild(folder, replace(saved, device=here.device, dtype=here.dtype, compile=False, k=tuple(k or saved.k)))
    if not (folder / METRICS).exists():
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


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    if ranks.MAIN:
        with atomic(path) as file:
            torch.save(state, file)
