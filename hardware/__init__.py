"""What depends on the machine: devices, fast kernels, sparse attention, several processes."""

from hardware.devices import fastest_dtype, pick_device, send, tokens_that_fit
from hardware.host import upkeep
from hardware.kernels import Linear, attend, autocast, dropout, linear
