"""`bench.py long`: forward and backward through BigBird-base on one long input, beside
transformers' BigBird.

Both have the same random weights and dtype, and are in training mode with no dropout. Ours also
computes the gate's gradient. "attention" is one layer's QKV product and its sparse attention.
In bfloat16 both have their weights cast, because transformers' BigBird fails under autocast on CPU.
"""

import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BigBirdConfig, BigBirdModel

import runs
from data import Example
from formats import Schema, Shape, collate
from hardware import autocast
from model import Encoder
from pretrained import load_encoder, load_tokenizer
from settings import Settings
from timing import Job, matrix_floor, peak_bytes, race

LENGTHS = (1024, 4096)


def forward_backward(forward: Job) -> None:
    out: Any = forward()
    hidden = out if isinstance(out, Tensor) else out[0]
    hidden.backward(torch.ones_like(hidden))


def forwards(
    ours: Encoder, theirs: nn.Module, length: int, device: str
) -> dict[str, dict[str, Job]]:
    ids = torch.randint(101, ours.config.vocab, (1, length), device=device)
    gate = torch.ones(1, length, device=device, requires_grad=True)
    x = torch.randn(
        1,
        length,
        ours.config.width,
        device=device,
        dtype=ours.norm.weight.dtype,
        requires_grad=True,
    )
    pattern = ours.pattern(ours.config, 0, ours.config.blocks(length)).to(device)

    # Their attention takes several masks, which the model around it builds: watch one call to get
    # them.
    their_attention = theirs.get_submodule("encoder.layer.0.attention.self")
    calls = []
    with (
        their_attention.register_forward_pre_hook(
            lambda _, *call: calls.append(call), with_kwargs=True
        ),
        torch.no_grad(),
    ):
        theirs(ids)
    (_, *masks), options = calls[0]
    our_layer: Any = ours.layers[0]
    return {
        "model": {
            "transformers": lambda: theirs(ids),
            "ours": lambda: ours(ids, 0 * ids, ids > 0, gate),
        },
        "attention": {
            "transformers": lambda: their_attention(x, *masks, **options),
            "ours": lambda: our_layer.attention(x, (gate - 1)[:, None, None], pattern, 0, False),
        },
    }


def step_memory(encoder: Encoder, settings: Settings) -> float:
    """The paper preset's peak in MiB on a row that fills its token budget: activations, weights,
    gradients, AdamW.
    """
    tokenizer = load_tokenizer(Settings.encoder)  # any will do
    settings = runs.configure(
        preset="paper", dataset="movies", device=settings.device, dtype=settings.dtype
    )
    run = runs.assemble(encoder.float(), Schema(tokenizer, ("NEG", "POS"), Shape(1, 0)), settings)
    rows = run.encode([Example(("film " * 4094,), 0, (b"\1\0" * 2047,))], "a review")
    weights = sum(parameter.nbytes for parameter in run.model.parameters())
    loss = partial(run.model.train().loss, collate(rows, settings.device))
    run.model.zero_grad()

    def step() -> None:
        with autocast(settings.device, settings.dtype):
            total = loss()["loss"]
        total.backward()

    return (4 * weights + peak_bytes(step)) / 2**20


def bench(settings: Settings) -> dict[str, Any]:
    config = BigBirdConfig.from_dict(
        {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    )
    theirs: Any = BigBirdModel(config)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = load_encoder(folder)
    ours.to(settings.device, getattr(torch, settings.dtype)).train()
    if settings.device == "cpu":  # as train.Trainer has it
        ours.tokens.sparse = True
        ours.tokens.weight.grad = torch.zeros_like(ours.tokens.weight)
    theirs.to(settings.device, getattr(torch, settings.dtype)).train()

    print("forward and backward, BigBird-base: transformers against ours")
    figures = {}
    for length in LENGTHS:
        for part, pair in forwards(ours, theirs, length, settings.device).items():
            jobs = {name: partial(forward_backward, forward) for name, forward in pair.items()}
            # This also leaves the weights' gradients in place, so they are not counted.
            time = race(jobs, settings)
            memory = {name: peak_bytes(job) / 2**20 for name, job in jobs.items()}
            floor = matrix_floor(jobs["ours"], settings)
            figures[f"{part}, {length}"] = {
                "seconds": time,
                "activation_mib": memory,
                "matrix_floor_seconds": floor,
            }
            print(
                f"  {part:9} {length} tokens: {time['transformers']:6.3f} "
                f"s against {time['ours']:6.3f} s"
                f" ({time['transformers'] / time['ours']:.1f}x; our products alone: {floor:.3f} s),"
                f" {memory['transformers']:5.0f} MiB against {memory['ours']:5.0f} MiB",
                flush=True,
            )
    figures["step, 4096"] = {"peak_mib": step_memory(ours, settings)}
    print(
        "  a REFER step on 4,096 tokens holds at most "
        f"{figures['step, 4096']['peak_mib']:.0f} MiB of tensors"
    )
    return figures
