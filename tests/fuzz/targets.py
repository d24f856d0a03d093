"""The fuzz targets. Each takes a seeded `random.Random` and a folder, and runs one case."""

import random
import tempfile
from pathlib import Path

import torch

from tests.fuzz import kernels, lookups, parsers

TARGETS = {
    "lookup": lookups.lookup,
    "mlp": kernels.mlp,
    "interaction": kernels.interaction,
    "row_file": kernels.row_file,
    "initial_values": kernels.initial_values,
    "data_file": parsers.data_file,
    "criteo_arrays": parsers.criteo_arrays,
    "workload": parsers.workload,
    "plan": parsers.plan,
    "checkpoint": parsers.checkpoint,
}
COLLECTIVE = ("lookup",)  # these run on every rank, and the others without a process group


def run_case(target, seed):
    """A seed gives the same case on every rank and in every run."""
    torch.manual_seed(seed)
    try:
        with tempfile.TemporaryDirectory() as folder:
            TARGETS[target](random.Random(seed), Path(folder))
    except BaseException as error:
        error.add_note(f"To repeat it: python -m tests.fuzz {target} --seed {seed} --cases 1")
        raise
