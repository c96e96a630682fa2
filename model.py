"""A transformer encoder that loads the public weights of BERT, MiniLM, RoBERTa and BigBird.

The four are one network with small differences, which `EncoderConfig` holds. What REFER adds is
the `gate`: a way to ask how the output would change if a token were attended to a little less.

Shapes: B examples, T tokens (word pieces and special tokens), D width, H heads.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hub
from files import UserError


@dataclass(frozen=True)
class EncoderConfig:
    family: str  # "bert", "roberta" or "big_bird"
    vocab: int
    width: int
    layers: int
    heads: int
    hidden: int  # of the feed-forward
    positions: int  # the longest input
    types: int
    eps: float
    gelu: Literal["none", "tanh"]  # exact, or the tanh approximation


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    """softmax(q k' / sqrt(d) + bias) v. q, k, v: (B, H, T, D / H); bias: (B, 1, 1, T), by key."""
    if q.device.type != "cpu":
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), p)
    # On CPU the fused kernel has no gradient for the bias, and tiny products are slower in bf16 than in float32.
    dtype = torch.promote_types(q.dtype, torch.float32) if k.shape[-2] <= 48 else q.dtype
    with torch.autocast("cpu", enabled=False):
        q, k, v = (x.to(dtype, memory_format=torch.contiguous_format) for x in (q, k, v))
        logits = torch.add(bias.to(dtype), q @ k.mT, alpha=q.shape[-1] ** -0.5)  # (B, H, T, T)
        return F.dropout(logits.softmax(-1), p) @ v


class Layer(nn.Module):
    """Attention, then a feed-forward; each is added to its input and normalised (post-norm)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width)  # one product is faster than three
        self.out = nn.Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width, config.eps)
        self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)
        self.output_norm = nn.LayerNorm(config.width, config.eps)

    def forward(self, x: Tensor, bias: Tensor, p: float, first_only: bool) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in self.qkv(x).unflatten(-1, (3, self.config.heads, -1)).unbind(2))
        if first_only:
            x, q = x[:, :1], q[:, :, :1]
        context = attend(q, k, v, bias, p).transpose(1, 2).flatten(2)  # (B, T, D)
        x = self.attention_norm(x + F.dropout(self.out(context), p))
        return self.output_norm(x + F.dropout(self.down(F.gelu(self.up(x), approximate=self.config.gelu)), p))


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.dropout = config, dropout
        self.tokens = nn.Embedding(config.vocab, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.types = nn.Embedding(config.types, config.width)
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))

    def forward(
        self, ids: Tensor, types: Tensor, mask: Tensor, gate: Tensor | None = None, first_only: bool = False
    ) -> Tensor:
        """Token ids (B, T) to hidden states (B, T, D).

        types: (B, T) segment ids. mask: (B, T), False on the padding, which is on the right.
        gate: (B, T), 1 at every token. It changes nothing, but its gradient tells what each token
            is worth: it stands for a factor on the token's attention weight as a key, in every layer.
        first_only: return (B, 1, D). A classifier reads no more, so the last layer skips the rest.
        """
        p = self.dropout if self.training else 0.0
        if self.config.family != "bert":
            types = torch.zeros_like(types)  # RoBERTa and BigBird were pre-trained on type 0 alone
        x = self.tokens(ids) + self.types(types) + self.positions.weight[: mask.shape[1]]
        x = self.norm(F.dropout(x, p)) if self.config.family == "big_bird" else F.dropout(self.norm(x), p)

        # A factor on a weight is log(gate) on its logit, and at 1 that has the value and slope of gate - 1.
        bias = torch.where(mask, 0.0 if gate is None else gate - 1, -torch.inf)[:, None, None, :]
        for layer in self.layers:
            x = layer(x, bias, p, first_only and layer is self.layers[-1])
        return x


# Public checkpoints ----------------------------------------------------------------------------

RENAME = [  # applied in order, from a checkpoint's name to ours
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
UNUSED = r"(pooler|cls|lm_head|classifier|qa_outputs)\.|embeddings\.(position|token_type)_ids$"  # heads, counters
FIRST_POSITION = {"bert": 0, "big_bird": 0, "roberta": 2}  # RoBERTa's rows 0 and 1 are no token's position
GELUS: dict[str, Literal["none", "tanh"]] = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


def translate_config(name: str, hf: dict[str, Any]) -> EncoderConfig:
    """Read a config.json. One may leave out whatever equals its family's base model."""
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
    return EncoderConfig(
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
    )


def load_encoder(name: str) -> Encoder:
    """Load a checkpoint by hub name or folder. A missing, misshapen or unknown tensor is an error."""
    config = translate_config(name, hub.read_config(name))
    weights = {}
    for key, tensor in hub.read_weights(name).items():
        for pattern, replacement in RENAME:
            key = re.sub(pattern, replacement, key)
        if not re.match(UNUSED, key):
            weights[key] = tensor
    encoder = Encoder(config)
    try:
        weights["positions.weight"] = weights["positions.weight"][FIRST_POSITION[config.family] :]
        for key in encoder.state_dict():
            if "qkv" in key:
                weights[key] = torch.cat([weights.pop(key.replace("qkv", part)) for part in ("query", "key", "value")])
        encoder.load_state_dict(weights, strict=True)
    except (KeyError, RuntimeError) as error:
        detail = f"no {error}" if isinstance(error, KeyError) else str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{name}: the weights do not fit config.json: {detail}") from error
    return encoder.eval()
