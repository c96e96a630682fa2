"""What depends on the machine: the device, its dtype, and detours around what is slow on it."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from files import UserError

# On CPU, torch generates a bf16 kernel for each shape, and by default keeps too few for all our lengths.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
packed: ContextVar[dict[Tensor, Tensor]] = ContextVar("packed")  # within `autocast`: weights as oneDNN lays them out


def pick_device(name: str) -> torch.device:
    try:
        best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        device = torch.device(best if name == "auto" else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} is not available here; try --device cpu") from error
    return device


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def release_memory(batches: int) -> None:
    """Each kernel that is kept pins a hole in glibc's heap: with T5, 25 MB a step. So we hand the holes back."""
    if batches % 25 == 0 and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def send(values: Any, device: str | torch.device) -> Tensor:
    """An array, list or tensor to a device. From pinned memory, the copy does not wait for a GPU's queue."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if "cuda" in str(device) else tensor.to(device)


@contextmanager
def autocast(device: str, dtype: str) -> Iterator[None]:
    """Within this, matrix products run in `dtype`. The weights stay in float32, and must not change."""
    token = packed.set({})
    try:
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=dtype == "bfloat16"):
            yield
    finally:
        packed.reset(token)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. Where no gradient is needed and the CPU has AVX-512, oneDNN's own product is up to twice as fast."""
    inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling() and packed.get(None) is not None
    usual = isinstance(weight, nn.Parameter) and x.numel() and x.dtype != torch.float64
    if not (inference and usual and x.is_cpu and has_bf16(x.device)):
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        if weight not in packed.get():  # on a few rows, as in decoding, this takes longer than the product
            packed.get()[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16())
        x, weight = x.bfloat16(), packed.get()[weight]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@functools.cache
def long_mask(p: float, dtype: torch.dtype, size: int) -> Tensor:
    return (torch.rand(size, generator=torch.Generator().manual_seed(0)) >= p).div(1 - p).to(dtype)


def dropout(x: Tensor, p: float) -> Tensor:
    """F.dropout. On CPU a fresh mask costs more than the attention, so we cut one from a long, ready one."""
    if p == 0 or not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, p)
    starts = 2**22
    size = 2 ** (starts + x.numel()).bit_length()  # rounded up to a power of two, so that few are cached
    start = int(torch.randint(starts, ()))
    return x * long_mask(p, x.dtype, size)[start : start + x.numel()].view(x.shape)
