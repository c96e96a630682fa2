"""What depends on the machine: devices, fast kernels, sparse attention, several processes."""

import os

lazy from hardware.devices import fastest_dtype, pick_device, release_memory, send, tokens_that_fit
lazy from hardware.kernels import Linear, attend, autocast, dropout, linear

# torch reads these as it loads, so the commands import this file first, by way of settings.py.
# A thread that has no work spins for so long before it sleeps. By default it spins for long enough
# to starve the thread that it waits for, whenever another process is busy too.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# oneDNN generates a bfloat16 kernel for each shape, and by default keeps too few for our lengths.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
