"""Linear layers, attention and dropout as torch computes them, with detours where a CPU is slow."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hardware.devices import has_bf16

# oneDNN generates a bfloat16 kernel for each shape, and by default keeps too few for our lengths.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
# Not cuDNN's, which plans anew for each length, and on an H100 more than doubles a step's time.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Within `autocast`: each weight as oneDNN lays it out.
packed: ContextVar[dict | None] = ContextVar("packed", default=None)


@contextmanager
def autocast(device: str, dtype: str) -> Iterator[None]:
    """Within this, matrix products run in `dtype`. The float32 weights must not change."""
    kind = torch.device(device).type
    half = torch.float16 if dtype == "float16" else torch.bfloat16
    enabled = dtype != "float32"
    with packed.set({}), sdpa_kernel(ATTENTION), torch.autocast(kind, half, enabled=enabled):
        yield


def same_attention() -> AbstractContextManager:
    """For what a backward pass computes again: outside `autocast`, it would get cuDNN's kernel."""
    if torch.compiler.is_compiling() or not torch.backends.cuda.cudnn_sdp_enabled():
        return nullcontext()  # the kernel is fixed already
    return sdpa_kernel(ATTENTION)


def on_plain_cpu(x: Tensor) -> bool:
    """The compiler has kernels of its own, and needs no detour."""
    return x.is_cpu and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. With AVX-512 and no gradient to take, oneDNN's own is up to twice as fast."""
    if torch.is_grad_enabled() or not on_plain_cpu(x) or not has_bf16(x.device):
        return F.linear(x, weight, bias)
    layouts = packed.get()
    usual = isinstance(weight, nn.Parameter) and x.numel() and x.dtype != torch.float64
    if layouts is None or not usual or torch.get_autocast_dtype("cpu") == torch.float16:
        return F.linear(x, weight, bias)
    # These two operators are private to torch. tests/test_model.py holds them to F.linear.
    if torch.is_autocast_enabled("cpu"):
        if weight not in layouts:  # on a few rows, this takes longer than the product
            layouts[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16())
        x = x.bfloat16()
        weight = layouts[weight]
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float, scale: float | None = None
) -> Tensor:
    """softmax(q k' / sqrt(d) + bias) v, with dropout p, and `scale` in place of 1 / sqrt(d).

    q, k, v: (B, H, T, d). The bias broadcasts to (B, H, T, T).
    """
    B, H, queries, d = q.shape
    # The CPU's fused kernel has no dropout and no gradient for the bias, and is slow on short rows.
    suits_cpu = queries > 128 and not p and not bias.requires_grad
    if suits_cpu or not on_plain_cpu(q):
        if bias.requires_grad and not q.requires_grad:
            q = q.detach().requires_grad_()  # CUDA prepares a backward pass only for q, k or v
        with same_attention():
            return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), p, scale=scale)

    tiny = k.shape[2] <= 48  # products this small are faster in float32 than in bfloat16
    dtype = torch.float32 if tiny and k.dtype == torch.bfloat16 else k.dtype
    q, k, v, bias = (
        x.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)
        for x in (q, k, v, bias.expand(B, H, -1, -1))
    )
    with torch.autocast("cpu", enabled=False):
        logits = torch.baddbmm(bias, q, k.mT, alpha=scale or d**-0.5)  # (B * H, T, T)
        return (dropout(logits.softmax(-1), p) @ v).unflatten(0, (B, H))


def dropout(x: Tensor, p: float) -> Tensor:
    """F.dropout. On a CPU a fresh mask costs more than attention, so we cut one from a long one."""
    if p == 0 or not on_plain_cpu(x):
        return F.dropout(x, p)
    starts = 2**22
    size = 2 ** (starts + x.numel()).bit_length()  # a power of two, so that few are cached
    start = int(torch.randint(starts, ()))
    mask = long_mask(p, x.dtype, size)[start : start + x.numel()]
    return x * mask.view(x.shape)


@functools.cache
def long_mask(p: float, dtype: torch.dtype, size: int) -> Tensor:
    kept = torch.rand(size, generator=torch.Generator().manual_seed(0)) >= p
    return kept.div(1 - p).to(dtype)
