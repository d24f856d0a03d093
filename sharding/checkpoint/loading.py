"""Reading a checkpoint, on any number of ranks and under any plan."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError, listing, suggest
from shardwright.sharding.checkpoint.chunk_files import dtype_of, read_into
from shardwright.sharding.checkpoint.dynamic_loading import load_dynamic
from shardwright.sharding.checkpoint.flatten import flatten_state, unflatten_state
from shardwright.sharding.checkpoint.manifest import check_assets, check_headers, read_manifest
from shardwright.sharding.checkpoint.random_state import accelerator_of, random_state_setters
from shardwright.sharding.checkpoint.saving import communicator_of, state_of, unwrapped
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.sharding.weights.dtensors import is_dtensor
from shardwright.sharding.weights.tensor import ShardedTensor


def load_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Any]) -> dict[str, Any]:
    """Load what `save_checkpoint` saved under the keys of `state`. Collective.

    >>> plain = sw.load_checkpoint("saved/100", {"model": model, "optimizer": optimizer, "step": 0})
    >>> plain["step"]

    Whatever has a `load_state_dict()` is loaded in place, on its own device whichever saved it.
    Plain data is returned, with its tensors on the CPU. On the world size that saved it, each rank
    gets its random state back, also its accelerator's. If damage is found, the error comes with the
    objects partly loaded.
    """
    return load(Path(path), state, communicator_of(state).named("load_checkpoint()"))


def load(
    folder: Path, state: Mapping[str, Any], comm: Communicator, *, growing: bool = False
) -> dict[str, Any]:
    """If the tables are `growing`, their rows beyond the stored ones stay as they are."""
    with comm.raising_on_all_ranks():
        manifest = read_manifest(folder)
        if comm.rank == 0:
            check_assets(folder, manifest)
        check_headers(folder, manifest, comm.rank, comm.size)
        targets = _load_targets(folder, manifest, state, growing=growing)
        setters = {}
        if manifest["world_size"] == comm.size:
            setters = random_state_setters(comm.rank, accelerator_of(targets.values(), comm))
        stored = manifest["tensors"]
        random_keys = setters.keys() & stored.keys()  # another kind of device may have saved it
        targets |= {key: _target(folder, key, stored[key], None) for key in random_keys}
        _read_tensors(folder, stored, targets)
        loaded = {key: unflatten_state(manifest["state"][key], targets) for key in state}
        for key, value in state.items():
            if hasattr(value, "load_state_dict"):
                try:
                    unwrapped(value).load_state_dict(loaded.pop(key))
                except (RuntimeError, ValueError, KeyError) as error:
                    raise ShardwrightError(f"{folder} does not fit '{key}': {error}") from None
        for key in random_keys:
            setters[key](targets[key])
    return loaded


def _load_targets(
    folder: Path, manifest: dict[str, Any], state: Mapping[str, Any], *, growing: bool
) -> dict[str, Tensor]:
    """The tensor to read into, for each one that is stored under a key of `state`."""
    unknown_keys = state.keys() - manifest["state"].keys()
    if unknown_keys:
        key = min(unknown_keys)
        raise ShardwrightError(f"{folder} holds no '{key}'. {suggest(key, manifest['state'])}")
    present: dict[str, Tensor] = {}
    for key, value in state.items():
        if hasattr(value, "load_state_dict"):
            flatten_state(state_of(value), present, key)
    stored = manifest["tensors"]
    if missing := [key for key in present if key not in stored]:
        raise ShardwrightError(f"{folder} does not fit: it lacks {listing(missing)}")
    requested = [key for key in stored if any(f"{key}/".startswith(f"{top}/") for top in state)]
    # An optimizer that has not stepped has no state yet. It is to be sharded like its parameter.
    owners = {path: p for key, value in state.items() for path, p in _state_owners(value, key)}
    for key in requested:
        owner = owners.get(key.rpartition("/")[0])
        if key not in present and is_dtensor(owner) and list(owner.shape) == stored[key]["shape"]:
            present[key] = torch.empty_like(owner, dtype=dtype_of(stored[key]))
    return {
        key: _target(folder, key, stored[key], present.get(key), growing=growing)
        for key in requested
    }


def _state_owners(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each parameter of an optimizer that is stored under `path`, with the path of its state."""
    if isinstance(value, CombinedOptimizer):
        for index, optimizer in enumerate(value.optimizers):
            yield from _state_owners(optimizer, f"{path}/optimizers/{index}")
    elif isinstance(value, torch.optim.Optimizer):
        parameters = (parameter for group in value.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            yield f"{path}/state/{index}", parameter


def _read_tensors(folder: Path, stored: dict[str, Any], targets: dict[str, Tensor]) -> None:
    """Fill `targets` in place. `stored` has the manifest's entry for each."""
    dynamic = {}
    for key, tensor in targets.items():
        if isinstance(tensor, ShardedTensor) and tensor.table.dynamic:
            dynamic[key] = tensor
        else:
            read_into(tensor, folder, key, stored[key])
    # Weights go first: they bring the keys that the optimizer state needs.
    for key in sorted(dynamic, key=lambda key: dynamic[key].field != "weight"):
        load_dynamic(folder, stored, key, dynamic[key])
    for tensor in targets.values():
        if isinstance(tensor, ShardedTensor):
            tensor.table.squared_norm = None


def read_tensor(folder: Path, manifest: dict[str, Any], key: str) -> Tensor:
    """One whole tensor, in this process alone."""
    tensor = _target(folder, key, manifest["tensors"][key], None)
    read_into(tensor, folder, key, manifest["tensors"][key])
    return tensor


def _target(
    folder: Path, key: str, stored: dict[str, Any], present: Tensor | None, *, growing: bool = False
) -> Tensor:
    """Where a stored tensor goes. An optimizer that has not stepped has no place for its state."""
    shape = stored["shape"]
    dtype = dtype_of(stored)
    if present is None:
        return torch.empty(shape, dtype=dtype)
    dynamic = isinstance(present, ShardedTensor) and present.table.dynamic is not None
    if dynamic != ("keys" in stored):
        raise ShardwrightError(f"{folder} does not fit: '{key}' is dynamic only there or only here")
    # A dynamic table is stored as the rows in use, so their number may differ.
    has_grown = growing and isinstance(present, ShardedTensor) and present.shape[0] >= shape[0]
    first_dim = 1 if dynamic or has_grown else 0
    if list(present.shape)[first_dim:] != shape[first_dim:] or present.dtype != dtype:
        raise ShardwrightError(
            f"{folder} does not fit: '{key}' is {shape} {dtype} there, and "
            f"{list(present.shape)} {present.dtype} here"
        )
    return present
