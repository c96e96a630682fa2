"""Between two batches on Linux: see to the heap, and to the threads. Neither changes a result."""

import ctypes
import os
import platform
import threading
import time
lazy import resource

import torch

M_TRIM_THRESHOLD = -1  # as malloc.h numbers them
M_MMAP_THRESHOLD = -3
CROWDED = 40  # times a second that the system takes a core from us, when another process wants it


def upkeep(batches: int) -> None:
    """`batches` counts from 1."""
    if platform.libc_ver()[0] == "glibc":
        tend_heap(batches)
        THREADS.suit_to_load()


def tend_heap(batches: int) -> None:
    """Return freed memory to the system every 25 batches, and at no other time.

    Left to itself glibc returns some after each layer, and the next has to fault it in again.
    Yet each kernel that oneDNN keeps pins a hole in the heap: with T5, 25 MB a step.
    """
    if batches % 25 == 1:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the largest that it takes
    elif batches % 25 == 0:
        ctypes.CDLL(None).malloc_trim(0)


class Threads:
    """An idle OpenMP thread spins, which is fastest until another process wants its core.

    Then it should sleep, or it starves the thread that it waits for. That choice is fixed once
    torch has loaded, except that GNU's OpenMP stops spinning while it has more threads than there
    are cores. So for as long as the CPU is crowded, we keep some spare ones.
    """

    def __init__(self) -> None:
        self.checked = 0.0
        self.preempted = 0
        self.calm = threading.Event()
        self.calm.set()

    def suit_to_load(self) -> None:
        now = time.monotonic()
        others = torch.get_num_threads() - 1
        if now < self.checked + 0.5 or not others:
            return
        preempted = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        rate = (preempted - self.preempted) / (now - self.checked)
        self.checked = now
        self.preempted = preempted
        if rate < CROWDED:
            self.calm.set()
        elif self.calm.is_set():
            self.calm = threading.Event()
            for _ in range((os.process_cpu_count() or 1) // others):
                threading.Thread(target=hold_spare_threads, args=[self.calm], daemon=True).start()


def hold_spare_threads(until: threading.Event) -> None:
    torch.ones(2**20).sum()  # a thread's first large operation gives it a team of its own
    until.wait()


THREADS = Threads()
