"""A rank of a job: `python -m benchmarks.gpu_host.worker MODULE:FUNCTION DEVICE BACKEND JSON`.

The function takes the rank's device and the keywords in JSON, and yields records. Each is printed
at once, so a job that runs out of time keeps what it has found. BACKEND is `none` for no process
group, and `default` for torch's choice.
"""

import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.gpu_host.jobs import RECORD_PREFIX, Record


def attempt(labels: Record, measure: Callable[..., Record], *arguments: Any) -> Record:
    """`labels` with what `measure` returns, or with its error, so that the next case can run."""
    try:
        return labels | measure(*arguments)
    except Exception:
        return labels | {"error": traceback.format_exc()[-3000:]}


def main() -> None:
    function, kind, backend, keywords = sys.argv[1:]
    rank = int(os.environ["RANK"])
    device = torch.device(kind)
    if backend != "none":
        if kind != "cpu":
            device = torch.device(kind, 0 if backend == "gloo" else rank)
            torch.accelerator.set_device_index(device.index)
        if backend == "default":
            backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, timeout=timedelta(seconds=120))
    for record in pkgutil.resolve_name(function)(device, **json.loads(keywords)):
        if rank == 0 or "error" in record:
            sys.stdout.write(f"{RECORD_PREFIX}{json.dumps(record)}\n")
    if dist.is_initialized():
        dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # tearing gloo down can deadlock


if __name__ == "__main__":
    main()
