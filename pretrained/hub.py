"""A checkpoint's files: found or downloaded, and read."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

from files import UserError, cause, reading
from formats import Tokenizer
from pretrained.spiece import as_tokenizer_json
from pretrained.wordpiece import from_vocab

REFETCH = "delete it and fetch it again"
MARKER = re.compile(r"\[(PAD|UNK|CLS|SEP|MASK)\]|<(/?s|pad|unk|mask|extra_id_\d+)>")
SAFETENSORS_DTYPES = frozendict(
    F64=torch.double,
    F32=torch.float,
    F16=torch.half,
    BF16=torch.bfloat16,
    I64=torch.long,
    I32=torch.int,
    I16=torch.short,
    I8=torch.int8,
    U8=torch.uint8,
    BOOL=torch.bool,
)


def find(name: str, *filenames: str) -> Path:
    if path := look_for(name, *filenames):
        return path
    raise UserError(f"{name}: has no {' or '.join(filenames)}")


def look_for(name: str, *filenames: str) -> Path | None:
    """The first of `filenames` that checkpoint `name` has, downloaded if need be."""
    for filename in filenames:
        if Path(name).is_dir():
            if Path(name, filename).is_file():
                return Path(name, filename)
            continue
        try:
            cached = try_to_load_from_cache(name, filename)  # a cached model needs no network
            if cached is not _CACHED_NO_EXIST:  # the cache also knows what a model lacks
                return Path(cached or hf_hub_download(name, filename))
        except errors.HFValidationError as error:
            raise UserError(f"{name} is neither a folder nor a hub name") from error
        except Exception as error:  # the hub's HTTP client has exception types of its own
            reason = error.__cause__ or error  # a mirror's 404 comes wrapped
            status = getattr(getattr(reason, "response", None), "status_code", None)
            if status == 404 and filename != "config.json":  # every checkpoint has that one
                continue
            if isinstance(try_to_load_from_cache(name, filenames[-1]), str):
                continue  # offline, and the cache holds a later choice
            raise UserError(
                f"{name} is not a folder, and its {filename} could not be downloaded from "
                f"huggingface.co ({cause(reason)}); "
                "check the name and the network, or give a folder"
            ) from error
    return None


def read_config(name: str) -> dict[str, Any]:
    return read_json(find(name, "config.json"))


def read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    with reading(path, REFETCH):
        return dict(json.loads(path.read_bytes()))


def load_tokenizer(name: str, kind: type[Tokenizer] = Tokenizer) -> Tokenizer:
    if read_config(name).get("model_type") == "big_bird":
        path = look_for(name, "spiece.model", "tokenizer.json")
    else:
        path = look_for(name, "tokenizer.json", "vocab.txt")
    if path is None:
        raise UserError(
            f"{name}: has no tokenizer.json; transformers writes one, by "
            "AutoTokenizer.from_pretrained(...).save_pretrained(folder)"
        )
    with reading(path, REFETCH):
        if path.suffix == ".model":
            return kind(as_tokenizer_json(path.read_bytes()))
        if path.suffix == ".txt":
            config = read_json(look_for(name, "tokenizer_config.json"))
            vocab = path.read_text().removesuffix("\n").split("\n")
            has_more = len(vocab) < read_config(name).get("vocab_size", 0)
            added = read_json(look_for(name, "added_tokens.json")) if has_more else {}
            parts = from_vocab(name, vocab, config, added)
        else:
            parts = read_json(path)
        # We read a "special" token in a user's text as text. That is for the network's own
        # markers, and not for those that were added to be typed, such as [E1].
        for token in parts.get("added_tokens", ()):
            token["special"] = token["special"] and bool(MARKER.fullmatch(token["content"]))
        return kind(json.dumps(parts, ensure_ascii=False))


def read_weights(name: str) -> dict[str, Tensor]:
    path = find(name, "model.safetensors", "pytorch_model.bin")
    with reading(path, REFETCH), path.open("rb") as file:
        if path.suffix == ".safetensors":
            return read_safetensors(path)
        if file.read(1) == b"\x80":  # a bare pickle, where a zip starts with "PK"
            raise UserError(
                f"{path}: is in torch's old, unzipped format, which cannot be loaded safely; "
                "use a copy that has a model.safetensors"
            )
        return torch.load(path, "cpu", weights_only=True)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format: 8 bytes of header length, a JSON header, then each tensor's raw bytes."""
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header = json.loads(raw[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        if start + end > len(raw):
            raise ValueError(f"it ends inside {name}")
        content = torch.tensor(raw[start + begin : start + end])
        tensors[name] = content.view(SAFETENSORS_DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors
