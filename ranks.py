"""The processes of a `torchrun` job, which share a file system. Started plainly, there is one, and these do nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

RANK, WORLD = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")) if "LOCAL_RANK" in os.environ else (0, 1)
MAIN = RANK == 0  # the one that prints and writes


@contextmanager
def joined() -> Iterator[None]:
    if WORLD > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())  # what "cuda" then means
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # the others wait through a download
    with nullcontext() if MAIN else open(os.devnull, "w") as sink, redirect_stdout(sink or sys.stdout):
        yield
    if WORLD > 1:
        dist.destroy_process_group()


def gather(items: list[Any]) -> list[Any]:
    """Every rank's items, in rank order. It also waits for them all."""
    if WORLD == 1:
        return items
    lists: list[Any] = [None] * WORLD
    dist.all_gather_object(lists, items)
    return list(chain.from_iterable(lists))
