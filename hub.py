"""Public checkpoints, by hub name or folder, into our networks."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from files import UserError, cause, reading
from model import Encoder, EncoderConfig
from t5 import T5, T5Config

REFETCH = "delete it and fetch it again"
JOINED = {"qkv": ("query", "key", "value"), "kv": ("k", "v"), "wi": ("wi_0", "wi_1")}  # faster as one product
DTYPES = {"F64": torch.double, "F32": torch.float, "F16": torch.half, "BF16": torch.bfloat16, "I64": torch.long}
DTYPES |= {"I32": torch.int, "I16": torch.short, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}  # in buffers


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
        if path.suffix == ".bin" and path.read_bytes()[:1] == b"\x80":  # a bare pickle, where a zip starts with "PK"
            raise UserError(
                f"{path}: is in torch's old, unzipped format, which cannot be loaded safely; "
                "give --encoder a copy that has a model.safetensors"
            )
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
    raw = np.memmap(path, np.uint8, "r")
    start, tensors = 8 + int.from_bytes(raw[:8].tobytes(), "little"), {}
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        if name != "__metadata__":
            begin, end = (start + offset for offset in entry["data_offsets"])
            if end > len(raw):
                raise ValueError(f"it ends inside {name}")
            tensors[name] = torch.tensor(raw[begin:end]).view(DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors


ENCODER_NAMES = [  # applied in order, from a checkpoint's name to ours
    (r"^(bert|roberta)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.word_embeddings", "tokens"),
    (r"^embeddings\.position_embeddings", "positions"),
    (r"^embeddings\.token_type_embeddings", "types"),
    (r"^embeddings\.LayerNorm", "norm"),
    (r"^encoder\.layer", "layers"),
    (r"attention\.self\.", ""),  # query, key and value, which are then joined as qkv
    (r"attention\.output\.dense", "out"),
    (r"attention\.output\.LayerNorm", "attention_norm"),
    (r"intermediate\.dense", "up"),
    (r"output\.dense", "down"),
    (r"output\.LayerNorm", "output_norm"),
]
ENCODER_UNUSED = r"(pooler|cls|lm_head|classifier|qa_outputs)\.|embeddings\.(position|token_type)_ids$"
FIRST_POSITION = {"bert": 0, "big_bird": 0, "roberta": 2}  # RoBERTa's rows 0 and 1 are no token's position
GELUS: dict[str, Literal["none", "tanh"]] = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


def load_encoder(name: str, max_length: int = 0) -> Encoder:
    """BERT, RoBERTa or BigBird. Its config.json may leave out whatever equals its family's base model."""
    hf = read_config(name)
    family = hf.get("model_type", "unknown")
    if family not in FIRST_POSITION:
        raise UserError(f"{name}: model_type is {family!r}; the encoder loads {', '.join(FIRST_POSITION)}")
    big_bird = family == "big_bird"
    activation = hf.get("hidden_act", "gelu_new" if big_bird else "gelu")
    supported = {"position_embedding_type": "absolute", "rescale_embeddings": False, "is_decoder": False}
    if activation not in GELUS:
        supported["hidden_act"] = "gelu"
    for key, value in supported.items():
        if hf.get(key, value) != value:
            raise UserError(f"{name}: {key} is {hf[key]!r}; the encoder implements only {value!r}")
    config = EncoderConfig(
        family=family,
        vocab=hf.get("vocab_size", {"bert": 30522, "roberta": 50265, "big_bird": 50358}[family]),
        width=hf.get("hidden_size", 768),
        layers=hf.get("num_hidden_layers", 12),
        heads=hf.get("num_attention_heads", 12),
        hidden=hf.get("intermediate_size", 3072),
        positions=hf.get("max_position_embeddings", 4096 if big_bird else 512) - FIRST_POSITION[family],
        types=hf.get("type_vocab_size", 2),
        eps=hf.get("layer_norm_eps", 1e-12),
        gelu=GELUS[activation],
        sparse=big_bird and hf.get("attention_type", "block_sparse") == "block_sparse",
        block=hf.get("block_size", 64),
        random_blocks=hf.get("num_random_blocks", 3),
    )
    encoder = Encoder(config)
    load_weights(name, encoder, ENCODER_NAMES, ENCODER_UNUSED, FIRST_POSITION[config.family])
    if max_length > config.positions:  # warm-start it as BigBird was from RoBERTa: table repeated, attention sparse
        repeated = encoder.positions.weight.detach()[torch.arange(max_length) % config.positions]
        encoder.positions = nn.Embedding.from_pretrained(repeated, freeze=False)
        encoder.config = replace(config, positions=max_length, sparse=True)
    return encoder.eval()


T5_NAMES = [
    (r"^shared", "tokens"),
    (r"^lm_head", "head"),
    (r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", "relative"),
    (r"block\.(\d+)\.layer\.0(\.SelfAttention)?", r"blocks.\1.attention"),
    (r"^decoder\.block\.(\d+)\.layer\.1(\.EncDecAttention)?", r"decoder.blocks.\1.cross"),
    (r"block\.(\d+)\.layer\.\d(\.DenseReluDense)?", r"blocks.\1.feed_forward"),
    (r"(final_)?layer_norm", "norm"),
]
T5_UNUSED = r".*\.(embed_tokens|cross\.relative_attention_bias)\."  # copies of the token table, and a stray tensor


def load_t5(name: str) -> T5:
    """Its config.json may leave out whatever equals t5-small's."""
    hf = read_config(name)
    kind = (hf.get("model_type"), hf.get("feed_forward_proj", "relu"))
    if kind not in (("t5", "relu"), ("t5", "gated-gelu")):
        raise UserError(f"{name}: is {kind[0]} with {kind[1]}; explaining in words needs t5, with relu or gated-gelu")
    config = T5Config(
        vocab=hf.get("vocab_size", 32128),
        width=hf.get("d_model", 512),
        layers=hf.get("num_layers", 6),
        decoder_layers=hf.get("num_decoder_layers") or hf.get("num_layers", 6),
        heads=hf.get("num_heads", 8),
        head_width=hf.get("d_kv", 64),
        hidden=hf.get("d_ff", 2048),
        buckets=hf.get("relative_attention_num_buckets", 32),
        max_distance=hf.get("relative_attention_max_distance", 128),
        eps=hf.get("layer_norm_epsilon", 1e-6),
        gated=kind[1] == "gated-gelu",
        tied=hf.get("scale_decoder_outputs", hf.get("tie_word_embeddings", True)),  # transformers 5 writes the first
    )
    network = T5(config)
    load_weights(name, network, T5_NAMES, T5_UNUSED + "|head" * config.tied)
    return network.eval()
