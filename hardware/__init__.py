"""What depends on the machine: devices, fast kernels, sparse attention, several processes."""

from hardware.devices import has_bf16, pick_device, release_memory, send
from hardware.kernels import Linear, attend, autocast, dropout, linear
