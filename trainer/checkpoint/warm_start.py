"""First weights from elsewhere: another run, or a file for one table."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from shardwright.conf.schema import CheckpointConfig
from shardwright.errors import ShardwrightError, suggest
from shardwright.sharding.checkpoint.loading import load
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.tensor import read_own_rows
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint


def warm_start(config: CheckpointConfig, model: nn.Module, comm: Communicator) -> None:
    """Load checkpoint.warm_start, then the files of checkpoint.tables over it. Collective."""
    if config.warm_start:
        load(find_checkpoint(config.warm_start, "checkpoint.warm_start"), {"model": model}, comm)
    tables = {p.table.name: p.table for p in table_parameters(model).values()}
    for name, file in config.tables.items():
        if name not in tables:
            raise ShardwrightError(
                f"checkpoint.tables: '{name}' is no table. {suggest(name, tables)}"
            )
        try:
            _load_table(tables[name], Path(file).expanduser())
        except (OSError, ValueError, EOFError, TypeError, SafetensorError) as error:
            raise ShardwrightError(
                f"checkpoint.tables.{name}: cannot use {file}: {error}"
            ) from None


def _load_table(table: Table, path: Path) -> None:
    """From a .npy file, or a safetensors file of one tensor: [rows, dim]."""
    with path.open("rb") as probe:
        is_numpy = probe.read(6) == b"\x93NUMPY"
    if is_numpy:
        shape = np.load(path, mmap_mode="r", allow_pickle=False).shape

        def read_rows(rows: slice) -> torch.Tensor:
            # Mapped anew for each block, so that the pages read do not stay in this rank's memory.
            return torch.tensor(np.load(path, mmap_mode="r")[rows].astype(np.float32))

        _copy(table, shape, read_rows)
        return
    with safe_open(path, "pt") as file:
        keys = file.keys()
        if len(keys) != 1:
            raise ValueError(f"it holds {len(keys)} tensors, not one")
        source = file.get_slice(keys[0])
        _copy(table, tuple(source.get_shape()), lambda rows: source[rows].float())


def _copy(table: Table, shape: tuple[int, ...], read: Callable[[slice], torch.Tensor]) -> None:
    """Fill this rank's shards. `read` gives [n, dim] for a slice of n rows of the file."""
    if table.dynamic:
        raise ValueError("the table is dynamic, and the file has no keys")
    if shape != (table.rows, table.dim):
        raise ValueError(f"it has shape {list(shape)}, and the table {[table.rows, table.dim]}")
    read_own_rows(table, read)
