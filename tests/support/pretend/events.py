"""Downloads that end only when the host waits, so that a read which comes too early shows."""

import threading

import torch

from tests.support.pretend.counting import note_wait, on_wait

_lock = threading.Lock()
_under_way = []


class Event:
    def __init__(self, clock):
        self.clock = clock

    def synchronize(self):
        note_wait("event")


def start_download(source, target):
    """Both are CPU tensors. Until the next wait, `target` holds values that no test expects."""
    with _lock:
        _under_way.append((source.clone(), target))
        target.fill_(torch.nan if target.is_floating_point() else 85)


@on_wait
def _finish_downloads():
    with _lock, torch.inference_mode():
        for values, target in _under_way:
            target.copy_(values)
        _under_way.clear()
