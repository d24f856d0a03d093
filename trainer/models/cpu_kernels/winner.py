"""Which dense kernels are the fastest on this CPU, as race.py has found. It imports no torch.

The answer is kept in the cache folder, so that a host repeats its results bit for bit.
"""

import hashlib
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Literal, cast, get_args

from shardwright.errors import ShardwrightError, suggest
from shardwright.host import cache_home

Contender = Literal["avx512", "avx2", "torch"]  # the two builds of our kernels, and torch's ops

VARIABLE = "SHARDWRIGHT_DENSE_KERNELS"

_REVISION = 1  # of our kernels. Raise it when their speed changes, and hosts race them again.


def winner(precision: str) -> Contender | None:
    """That which the environment names, or else that on record. None before the first race."""
    names = get_args(Contender)
    if named := os.environ.get(VARIABLE):
        if named not in names:
            raise ShardwrightError(f"{VARIABLE} cannot be '{named}'. {suggest(named, names)}")
        return cast(Contender, named)
    try:
        recorded = record_path(precision).read_text(errors="replace")
    except OSError:
        return None
    return cast(Contender, recorded) if recorded in names else None


def record_path(precision: str) -> Path:
    """A race holds for one model of CPU, one version of torch and one precision."""
    cpuinfo = Path("/proc/cpuinfo")
    about = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    model = sorted(set(re.findall(r"^(?:model name|model|cpu family)\s*:.*", about, re.MULTILINE)))
    conditions = model, version("torch"), _REVISION, precision
    digest = hashlib.sha256(repr(conditions).encode()).hexdigest()
    return cache_home() / "dense_kernels" / digest[:32]
