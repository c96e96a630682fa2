"""How the benchmarks measure time and memory."""

import math
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from settings import Settings

Job = Callable[[], object]
ROUNDS = 3


def seconds(job: Job, settings: Settings) -> float:
    start = time.perf_counter()
    job()
    torch.zeros(1, device=settings.device).item()  # waits for a GPU to finish
    return time.perf_counter() - start


def race(jobs: Mapping[str, Job], settings: Settings) -> dict[str, float]:
    """Each job's median seconds.

    They take turns, so that a busy moment hits all; the first turn only warms up.
    """
    rounds = [
        {name: seconds(job, settings) for name, job in jobs.items()} for _ in range(1 + ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in jobs}


@cache
def matrix_peak(settings: Settings) -> float:
    """FLOP/s of the fastest of 20 large products."""
    n = 2048 if settings.device == "cpu" else 8192
    x = torch.randn(n, n, device=settings.device).to(getattr(torch, settings.dtype))
    return 2 * n**3 / min(seconds(lambda: x @ x, settings) for _ in range(20))


def matrix_floor(job: Job, settings: Settings) -> float:
    """The seconds that a job would take if its matrix products ran at the peak and all else were
    free.
    """

    def of_linear(x_shape: Any, *_: Any, out_shape: Any) -> int:
        return 2 * math.prod(out_shape) * x_shape[-1]

    detours = {torch.ops.mkldnn._linear_pointwise: of_linear}  # see hardware.kernels.linear
    with FlopCounterMode(display=False, custom_mapping=detours) as counter:
        job()
    return counter.get_total_flops() / matrix_peak(settings)


def operations(job: Job) -> int:
    """How many of torch's operations a job runs, views aside.

    On a GPU, each is at least one launch.
    """
    count = 0

    class Count(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            nonlocal count
            count += not function.is_view
            return function(*args, **kwargs or {})

    with Count():
        job()
    return count


def peak_bytes(job: Job) -> int:
    """The most memory that the tensors made by a job hold at one time.

    What exists before it does not count.
    """
    live: dict[int, int] = {}
    peak = 0

    def storages(tree: Any) -> dict[int, torch.UntypedStorage]:
        tensors = [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and not x.is_sparse]
        return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            nonlocal peak
            out = function(*args, **kwargs or {})
            given = storages((args, kwargs))
            for address, storage in storages(out).items():
                if address not in given:  # neither a view nor written in place
                    live[address] = storage.nbytes()
                    weakref.finalize(storage, live.pop, address, 0)
            peak = max(peak, sum(live.values()))
            return out

    with Watch():
        job()
    return peak
