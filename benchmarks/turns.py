"""Times several steps in turns, within the same processes."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from benchmarks.table_shapes import Step


def take_turns(
    steps: Sequence[Step], draw_batch: Callable[[], Any], turns: int, steps_a_turn: int = 6
) -> list[list[float]]:
    """The seconds of each one's steps. The first turn, and each turn's first step, are left out."""
    seconds: list[list[float]] = [[] for _ in steps]
    for turn in range(turns + 1):
        for step, own in zip(steps, seconds, strict=True):
            batches = [draw_batch() for _ in range(steps_a_turn + 1)]
            if dist.is_initialized():
                dist.barrier()
            for number, batch in enumerate(batches):
                started = time.perf_counter()
                step(batch)
                if turn and number:
                    own.append(time.perf_counter() - started)
    return seconds
