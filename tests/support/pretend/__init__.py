"""A pretend accelerator, on which device code is tested without one.

Its tensors are on the device "pretend", but their memory is the host's, and each op runs on the
CPU. It refuses what CUDA refuses, and counts launches and waits for the device. It has no streams,
and cannot show a race. It rests on private parts of torch, and changes a process for good, so
tests use it in the workers of the fixture `device_pool`.
"""

from tests.support.pretend.backend import NAME, install
from tests.support.pretend.counting import counted

DEVICE = f"{NAME}:0"

__all__ = ["DEVICE", "NAME", "counted", "install"]
