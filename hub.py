"""Find a public checkpoint, by hub name or folder, and read its files."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from files import UserError, cause, reading

REFETCH = "delete it and fetch it again"
JOINED = {"qkv": ("query", "key", "value"), "kv": ("k", "v"), "wi": ("wi_0", "wi_1")}  # faster as one product
SAFETENSORS_TYPES = dict(F64=torch.float64, F32=torch.float32, F16=torch.float16, BF16=torch.bfloat16, BOOL=torch.bool)
SAFETENSORS_TYPES |= dict(I64=torch.int64, I32=torch.int32, I16=torch.int16, I8=torch.int8, U8=torch.uint8)


def find(name: str, *filenames: str) -> Path:
    """The first of `filenames` that checkpoint `name` has, downloaded if need be."""
    if Path(name).is_dir():
        for filename in filenames:
            if (Path(name) / filename).is_file():
                return Path(name) / filename
    else:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import

        for filename in filenames:
            try:
                cached = try_to_load_from_cache(name, filename)  # a cached model needs no network
                return Path(cached if isinstance(cached, str) else hf_hub_download(name, filename))
            except errors.HFValidationError as error:
                raise UserError(f"encoder {name} is neither a folder nor a hub name") from error
            except errors.RemoteEntryNotFoundError:
                continue
            except Exception as error:  # the hub's HTTP client has exception types of its own
                if isinstance(try_to_load_from_cache(name, filenames[-1]), str):
                    continue  # offline, and the cache holds a later choice
                raise UserError(
                    f"encoder {name} is not a folder, and its {filename} could not be downloaded from huggingface.co "
                    f"({cause(error.__cause__ or error)}); check the name and the network, or give --encoder a folder"
                ) from error
    raise UserError(f"{name}: has no {' or '.join(filenames)}")


def read_config(name: str) -> dict[str, Any]:
    path = find(name, "config.json")
    with reading(path, REFETCH):
        return dict(json.loads(path.read_bytes()))


def load_weights(name: str, network: nn.Module, table: list[tuple[str, str]], unused: str, skip: int = 0) -> None:
    """Rename each tensor by `table`, drop the `unused`, and the first `skip` positions. Any misfit is an error."""
    path, weights = find(name, "model.safetensors", "pytorch_model.bin"), {}
    with reading(path, REFETCH):
        theirs = read_safetensors(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    for key, tensor in theirs.items():
        for pattern, replacement in table:
            key = re.sub(pattern, replacement, key)
        if not re.match(unused, key):
            weights[key] = tensor[skip:] if key == "positions.weight" else tensor
    try:
        for key in network.state_dict().keys() - weights.keys():
            stem, layer, kind = key.rsplit(".", 2) if key.count(".") > 1 else ("", "", "")
            if parts := JOINED.get(layer):
                weights[key] = torch.cat([weights.pop(f"{stem}.{part}.{kind}") for part in parts])
        network.load_state_dict(weights, strict=True)
    except (KeyError, RuntimeError) as error:
        detail = f"no {error}" if isinstance(error, KeyError) else str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{name}: the weights do not fit config.json: {detail}") from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format: 8 bytes of header length, a JSON header, then each tensor's raw bytes."""
    tensors = {}
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > path.stat().st_size:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            raw = torch.empty(end - begin, dtype=torch.uint8)  # a buffer each: offsets need not be aligned
            file.seek(start + begin)
            if file.readinto(raw.numpy().data) != end - begin:
                raise ValueError(f"it ends inside {name}")
            tensors[name] = raw.view(SAFETENSORS_TYPES[entry["dtype"]]).view(entry["shape"])
    return tensors
