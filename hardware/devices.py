"""Which device there is, what it computes in, and how tensors get there."""

import functools
from typing import Any

import torch
from torch import Tensor

from files import UserError


def pick_device(name: str) -> torch.device:
    if name == "auto":
        other = "mps" if torch.backends.mps.is_available() else "cpu"
        name = "cuda" if torch.cuda.is_available() else other
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} is not available here; try --device cpu") from error
    return torch.device(name)


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(features.get, ("avx512_bf16", "amx_bf16")))


def fastest_dtype(device: torch.device) -> str:
    if has_bf16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" else "float32"


def tokens_that_fit(card: torch.device) -> int:
    """In one backward pass of REFER on a base-size encoder, with room to spare."""
    gigabytes = torch.cuda.get_device_properties(card).total_memory / 1e9
    free = gigabytes - 5  # beside the weights, their gradients and AdamW's state
    return max(2048, int(free * 512))


def send(values: Any, device: str | torch.device) -> Tensor:
    """An array, list or tensor to a device."""
    tensor = torch.as_tensor(values)
    if "cuda" in str(device):  # from pinned memory, the copy does not wait for the GPU's queue
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
