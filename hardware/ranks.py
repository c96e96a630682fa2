"""The processes of a `torchrun` job, which share a file system.

Started plainly, there is one process, and these do nothing.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist

LAUNCHED = "LOCAL_RANK" in os.environ  # by torchrun
RANK = int(os.environ["RANK"]) if LAUNCHED else 0
WORLD = int(os.environ["WORLD_SIZE"]) if LAUNCHED else 1
MAIN = RANK == 0  # the one that prints and writes


@contextmanager
def joined() -> Iterator[None]:
    if WORLD > 1:
        backend = "gloo"
        if torch.cuda.is_available():
            backend = "cpu:gloo,cuda:nccl"
            # "cuda" then means this process's own card.
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # to wait through a download
    with ExitStack() as stack:
        if not MAIN:
            sink = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(sink))
        yield
    if WORLD > 1:
        dist.destroy_process_group()


@contextmanager
def main_first() -> Iterator[None]:
    """The other processes enter this only once the main one has left it."""
    if not MAIN:
        wait()
    yield
    if MAIN:
        wait()


def open_on_main(path: Path) -> IO[bytes]:
    """To append to, unbuffered. What the other processes write is thrown away."""
    return open(path if MAIN else os.devnull, "ab", buffering=0)


def share[T](items: list[T]) -> list[T]:
    return items[RANK::WORLD]


def gather[T](items: list[T]) -> list[T]:
    """Every process's items, in rank order."""
    if WORLD == 1:
        return items
    lists: list = [None] * WORLD
    dist.all_gather_object(lists, items)
    return [*each for each in lists]


def wait() -> None:
    """Until every process has come this far."""
    gather([])


def any_of(flag: bool) -> bool:
    return any(gather([flag]))


def total(numbers: dict[str, float]) -> dict[str, float]:
    sums: Counter = Counter()
    for each in gather([numbers]):
        sums.update(each)
    return dict(sums)


def combine(model: torch.nn.Module) -> None:
    """After a backward pass, in which each process saw its own rows.

    A loss is divided by the rows of the whole step, so the gradients are summed. Each process has
    also adapted AIMLE on its own, so the buffers are averaged.
    """
    if WORLD == 1:
        return
    for weight in model.parameters():
        if weight.requires_grad:
            if weight.grad is None:  # a process may have had no row
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad)
    for buffer in model.buffers():
        if buffer.is_floating_point():
            dist.all_reduce(buffer.div_(WORLD))
