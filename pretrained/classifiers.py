"""A sequence classifier that someone else trained: its label names, and the head on its encoder."""

from collections import OrderedDict

from torch import nn

from files import UserError
from model import EncoderConfig
from pretrained.hub import read_config
from pretrained.networks import FAMILIES, fill, renamed
from refer import Head

# Each family's head is two linear layers on the first token: their names, and what is between.
HEADS = frozendict(
    bert=(r"(bert\.)?pooler\.dense", nn.Tanh, "classifier"),
    distilbert=("pre_classifier", nn.ReLU, "classifier"),
    roberta=(r"classifier\.dense", nn.Tanh, r"classifier\.out_proj"),
)


def class_names(name: str) -> tuple[str, ...]:
    """This reads only the config, so what we cannot explain is refused before a long download."""
    config = read_config(name)
    family = config.get("model_type")
    if FAMILIES.get(str(family)) not in HEADS:
        known = [theirs for theirs, ours in FAMILIES.items() if ours in HEADS]
        raise UserError(f"{name}: model_type is {family!r}; we explain {', '.join(known)}")
    for kind in config.get("architectures") or ():
        if not kind.endswith("ForSequenceClassification"):
            raise UserError(
                f"{name}: is a {kind}, not a sequence classifier; to train one, use --encoder"
            )

    names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    problem = config.get("problem_type") or "single_label_classification"
    if len(names) == 1 or problem != "single_label_classification":
        head = "multi-label" if problem.startswith("multi") else "regression"
        raise UserError(f"{name}: has a {head} head, and we explain a choice of one class")
    return tuple(str(names[number]) for number in sorted(names, key=int))


def make_head(config: EncoderConfig, classes: int) -> nn.Module:
    _, activation, _ = HEADS[config.family]
    dense = Head(config.width, config.width)
    out = Head(config.width, classes)
    return nn.Sequential(OrderedDict(dense=dense, activation=activation(), out=out))


def load_head(head: nn.Module, config: EncoderConfig, name: str) -> None:
    dense, _, out = HEADS[config.family]
    table = [(rf"^{dense}\.", "dense."), (rf"^{out}\.", "out.")]
    fill(head, renamed(name, table, unused=r"(?!dense\.|out\.)"), name)
