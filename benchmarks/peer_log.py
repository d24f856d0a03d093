"""Leaves a peer's step times and peak memory where the harness finds the trainer's."""

import json
import os
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist


def _peak_bytes() -> int:
    """Not the trainer's own function, since a job may run on a version that has it elsewhere."""
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


class PeerLog:
    def __init__(self, run_dir: str, every: int = 1, batch_building_seconds: float = 0) -> None:
        self._folder, self._every, self._building = Path(run_dir), every, batch_building_seconds
        self._folder.mkdir(exist_ok=True)
        self._steps = 0

    def step(self, loss: torch.Tensor) -> None:
        self._steps += 1
        if self._steps % self._every == 0 and dist.get_rank() == 0:
            record = {"step": self._steps, "loss": loss.item(), "time": time.time()}
            with (self._folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(record) + "\n")

    def finish(self) -> None:
        peaks = [None] * dist.get_world_size()
        dist.all_gather_object(peaks, _peak_bytes())
        if dist.get_rank() == 0:
            summary = {
                "peak_rss_bytes": peaks,
                "batch_building_seconds": self._building,
            }
            (self._folder / "summary.json").write_text(json.dumps(summary))
        dist.barrier()
        os._exit(0)  # gloo can deadlock as it is torn down
