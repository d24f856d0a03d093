"""A pretend accelerator, on which device code is tested without one.

Its tensors are on the device "pretend", but their memory is the host's, and each op runs on the
CPU. It refuses what CUDA refuses, and counts launches and waits for the device. Its streams run
each op at once, and `watched` finds those that could race on a card. It rests on private parts of
torch, and changes a process for good, so tests use it in the workers of the fixture `device_pool`.
"""

from tests.support.pretend.backend import NAME, install
from tests.support.pretend.counting import counted
from tests.support.pretend.streams import watched

DEVICE = f"{NAME}:0"

__all__ = ["DEVICE", "NAME", "counted", "install", "watched"]
