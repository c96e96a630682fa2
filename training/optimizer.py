"""AdamW, with a share of the learning rate for each weight."""

import torch

from hardware import ranks
from method import Method
from model import Encoder
from refer import Head
from settings import FP16, Settings
from t5 import T5


def make_optimizer(model: Method) -> torch.optim.AdamW:
    """For the part that the model's current stage trains. The other parts are frozen."""
    model.requires_grad_(False).zero_grad()
    part = model.get_submodule(model.stage).requires_grad_()

    # The top layer has the full rate. Below it, each has `layer_decay` of the one above.
    decay = model.settings.layer_decay
    shares = dict.fromkeys(part.parameters(), 1.0)
    for module in part.modules():
        if isinstance(module, Head):
            shares |= dict.fromkeys(module.parameters(), model.settings.head_lr)
        if isinstance(module, Encoder):
            shares |= dict.fromkeys(module.parameters(), decay ** len(module.layers))  # embeddings
            for layers_above, layer in enumerate(reversed(module.layers)):
                shares |= dict.fromkeys(layer.parameters(), decay**layers_above)
                if model.settings.compile:  # layer by layer, so that they share a few graphs
                    layer.compile(dynamic=True)
        if isinstance(module, Encoder | T5) and module.tokens.weight.is_cpu and ranks.WORLD == 1:
            # A batch touches few of the token table's rows. Adding those to a standing gradient is
            # faster than building a new table for each pass.
            module.tokens.sparse = True
            module.tokens.weight.grad = torch.zeros_like(module.tokens.weight)
    for parameter in model.unguided():
        shares[parameter] *= model.settings.unguided_lr

    groups = [
        {"scale": scale, "params": [weight for weight in shares if shares[weight] == scale]}
        for scale in dict.fromkeys(shares.values())  # in a fixed order: checkpoints depend on it
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)


def make_scaler(settings: Settings) -> torch.GradScaler:
    """In float16 small gradients round to 0, so the loss is scaled up and they are scaled back.

    A step that overflows is skipped, and halves the scale. AIMLE's gradient is proportional to
    the one that it is given, so the scale passes through it.
    """
    device = torch.device(settings.device).type
    scaler = torch.GradScaler(device, init_scale=2**12, enabled=settings.dtype == FP16)
    if scaler.is_enabled():  # this starts it, even in a process whose share of a step is empty
        scaler.scale(torch.zeros((), device=settings.device))
    return scaler
