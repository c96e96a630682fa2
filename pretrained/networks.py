"""From a checkpoint's config and the names of its tensors to ours."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from files import UserError
from model import Encoder, EncoderConfig
from pretrained.hub import read_config, read_weights
from t5 import T5, T5Config

# Our layers that are several of theirs, because one product is faster.
JOINED = frozendict(qkv=("query", "key", "value"), kv=("k", "v"), wi=("wi_0", "wi_1"))

ENCODER_NAMES = (  # applied in order, from a checkpoint's name to ours
    (r"^(bert|distilbert|roberta)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.word_embeddings", "tokens"),
    (r"^embeddings\.position_embeddings", "positions"),
    (r"^embeddings\.token_type_embeddings", "types"),
    (r"^embeddings\.LayerNorm", "norm"),
    (r"^(encoder|transformer)\.layer", "layers"),
    (r"attention\.self\.", ""),  # query, key and value, which are then joined as qkv
    (r"attention\.q_lin", "query"),  # here, and after each |, is DistilBERT's name
    (r"attention\.k_lin", "key"),
    (r"attention\.v_lin", "value"),
    (r"attention\.output\.dense|attention\.out_lin", "out"),
    (r"attention\.output\.LayerNorm|sa_layer_norm", "attention_norm"),
    (r"intermediate\.dense|ffn\.lin1", "up"),
    (r"output\.dense|ffn\.lin2", "down"),
    (r"output\.LayerNorm|output_layer_norm", "output_norm"),
)
ENCODER_UNUSED = (
    r"(pooler|cls|lm_head|vocab_\w+|(pre_)?classifier|qa_outputs)\."
    r"|embeddings\.(position|token_type)_ids$"
)
# From a config's model_type to our family, and the vocabulary of that family's base model.
FAMILIES = frozendict(
    {name: name for name in ("bert", "big_bird", "distilbert", "roberta")}
    | {"xlm-roberta": "roberta"}
)
VOCABS = frozendict(bert=30522, big_bird=50358, distilbert=30522, roberta=50265)
DISTILBERT_KEYS = frozendict(  # of its config, as the others call them
    dim="hidden_size",
    n_layers="num_hidden_layers",
    n_heads="num_attention_heads",
    hidden_dim="intermediate_size",
    activation="hidden_act",
)
GELUS = frozendict(gelu="none", gelu_new="tanh", gelu_pytorch_tanh="tanh")

T5_NAMES = (
    (r"^shared", "tokens"),
    (r"^lm_head", "head"),
    (r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", "relative"),
    (r"block\.(\d+)\.layer\.0(\.SelfAttention)?", r"blocks.\1.attention"),
    (r"^decoder\.block\.(\d+)\.layer\.1(\.EncDecAttention)?", r"decoder.blocks.\1.cross"),
    (r"block\.(\d+)\.layer\.\d(\.DenseReluDense)?", r"blocks.\1.feed_forward"),
    (r"(final_)?layer_norm", "norm"),
)
# Copies of the token table, and a stray tensor.
T5_UNUSED = r".*\.(embed_tokens|cross\.relative_attention_bias)\."


def load_encoder(name: str, max_length: int = 0) -> Encoder:
    """Its config may leave out what equals its family's base model's."""
    theirs = read_config(name)
    kind = theirs.get("model_type", "unknown")
    if kind not in FAMILIES:
        raise UserError(f"{name}: model_type is {kind!r}; the encoder loads {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    if family == "distilbert":
        theirs |= {ours: theirs[key] for key, ours in DISTILBERT_KEYS.items() if key in theirs}
        theirs = {"num_hidden_layers": 6} | theirs | {"type_vocab_size": 1}
    big_bird = family == "big_bird"
    activation = theirs.get("hidden_act", "gelu_new" if big_bird else "gelu")
    supported = {
        "hidden_act": activation if activation in GELUS else "gelu",
        "position_embedding_type": "absolute",
        "rescale_embeddings": False,
        "is_decoder": False,
    }
    for key, value in supported.items():
        if theirs.get(key, value) != value:
            raise UserError(
                f"{name}: {key} is {theirs[key]!r}; the encoder implements only {value!r}"
            )

    # RoBERTa's positions start after its padding's number.
    skipped = theirs.get("pad_token_id", 1) + 1 if family == "roberta" else 0
    config = EncoderConfig(
        family=family,
        vocab=theirs.get("vocab_size", VOCABS[family]),
        width=theirs.get("hidden_size", 768),
        layers=theirs.get("num_hidden_layers", 12),
        heads=theirs.get("num_attention_heads", 12),
        hidden=theirs.get("intermediate_size", 3072),
        positions=theirs.get("max_position_embeddings", 4096 if big_bird else 512) - skipped,
        types=theirs.get("type_vocab_size", 2),
        eps=theirs.get("layer_norm_eps", 1e-12),
        gelu=GELUS[activation],
        sparse=big_bird and theirs.get("attention_type", "block_sparse") == "block_sparse",
        block=theirs.get("block_size", 64),
        random_blocks=theirs.get("num_random_blocks", 3),
    )
    encoder = Encoder(config)
    weights = renamed(name, ENCODER_NAMES, ENCODER_UNUSED)
    if "positions.weight" in weights:
        weights["positions.weight"] = weights["positions.weight"][skipped:]
    if family == "distilbert":  # it has no types
        weights["types.weight"] = torch.zeros(1, config.width)
    fill(encoder, weights, name)

    if max_length > config.positions:  # as BigBird was warm-started from RoBERTa
        repeated = encoder.positions.weight.detach()[torch.arange(max_length) % config.positions]
        encoder.positions = nn.Embedding.from_pretrained(repeated, freeze=False)
        encoder.config = replace(config, positions=max_length, sparse=True)
    return encoder.eval()


def load_t5(name: str) -> T5:
    """Its config may leave out whatever equals t5-small's."""
    theirs = read_config(name)
    family = theirs.get("model_type")
    activation = theirs.get("feed_forward_proj", "relu")
    if family != "t5" or activation not in ("relu", "gated-gelu"):
        raise UserError(
            f"{name}: is {family} with {activation}; "
            "explaining in words needs t5, with relu or gated-gelu"
        )
    layers = theirs.get("num_layers", 6)
    config = T5Config(
        vocab=theirs.get("vocab_size", 32128),
        width=theirs.get("d_model", 512),
        layers=layers,
        decoder_layers=theirs.get("num_decoder_layers") or layers,
        heads=theirs.get("num_heads", 8),
        head_width=theirs.get("d_kv", 64),
        hidden=theirs.get("d_ff", 2048),
        buckets=theirs.get("relative_attention_num_buckets", 32),
        max_distance=theirs.get("relative_attention_max_distance", 128),
        eps=theirs.get("layer_norm_epsilon", 1e-6),
        gated=activation == "gated-gelu",
        # transformers 5 writes the first of these.
        tied=theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True)),
    )
    network = T5(config)
    unused = T5_UNUSED + "|head" if config.tied else T5_UNUSED
    fill(network, renamed(name, T5_NAMES, unused), name)
    return network.eval()


def renamed(name: str, table: Sequence[tuple[str, str]], unused: str) -> dict[str, Tensor]:
    weights = {}
    for key, tensor in read_weights(name).items():
        for pattern, replacement in table:
            key = re.sub(pattern, replacement, key)
        if not re.match(unused, key):
            weights[key] = tensor
    return weights


def fill(network: nn.Module, weights: dict[str, Tensor], name: str) -> None:
    """A tensor that is missing, misshapen or left over is an error."""
    try:
        for key in network.state_dict().keys() - weights.keys():
            layer = key.split(".")[-2]
            if layer in JOINED:
                parts = [key.replace(f".{layer}.", f".{part}.") for part in JOINED[layer]]
                weights[key] = torch.cat([weights.pop(part) for part in parts])
        network.load_state_dict(weights, strict=True)
    except (KeyError, RuntimeError) as error:
        detail = str(error).splitlines()[-1].strip()[:200]
        if isinstance(error, KeyError):
            detail = "no " + detail
        raise UserError(f"{name}: the weights do not fit config.json: {detail}") from error
