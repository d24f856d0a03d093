"""Writing a checkpoint, which appears whole or not at all."""

import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.file_io import file_errors, fsync
from shardwright.sharding import torch_private
from shardwright.sharding.checkpoint.dynamic_saving import dynamic_parts
from shardwright.sharding.checkpoint.flatten import flatten_state
from shardwright.sharding.checkpoint.local_parts import LocalParts, to_write
from shardwright.sharding.checkpoint.manifest import file_digest, write_manifest
from shardwright.sharding.checkpoint.random_state import accelerator_of, random_states
from shardwright.sharding.checkpoint.safetensors_files import HEADER_METADATA, Written, write_files
from shardwright.sharding.comm.communicator import Communicator, default_device
from shardwright.sharding.state_dict import walk
from shardwright.sharding.weights.dtensors import is_dtensor
from shardwright.sharding.weights.tensor import ShardedTensor


def save_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """Save `state` into the new folder `path`, which all ranks must be able to reach. Collective.

    >>> sw.save_checkpoint(f"saved/{step}", {"model": model, "optimizer": optimizer, "step": step})

    A value is anything with a `state_dict()`, or plain data. Each rank writes its own shards, of
    tables and of what FSDP2 has sharded, and its random state. All else is taken from rank 0.
    """
    Saving(Path(path), state, communicator_of(state).named("save_checkpoint()")).finish()


def communicator_of(state: Mapping[str, Any]) -> Communicator:
    """That of the tables in `state`, or if it has none that of all ranks."""
    tensors: list[Any] = []
    for value in state.values():
        if isinstance(value, nn.Module):
            tensors += value.parameters()
        elif isinstance(value, torch.optim.Optimizer):
            tensors += (tensor for group in value.param_groups for tensor in group["params"])
        else:
            tensors += torch_private.leaves(state_of(value))
    comms = {
        t.table.all_ranks.group: t.table.all_ranks for t in tensors if isinstance(t, ShardedTensor)
    }
    if len(comms) > 1:
        raise ShardwrightError("tables of different process groups need separate checkpoints")
    return next(iter(comms.values()), None) or Communicator(default_device())


def unwrapped(value: Any) -> Any:
    """A module without the wrappers of DDP and torch.compile. Any other value as it is."""
    if not isinstance(value, nn.Module):
        return value
    _, module = next(walk(value))
    return module


def state_of(value: Any) -> Any:
    return unwrapped(value).state_dict() if hasattr(value, "state_dict") else value


def _check_meshes(tensors: Mapping[str, Tensor], comm: Communicator) -> None:
    """Refuse a DTensor that lies on other ranks than those that save: parts could be missing."""
    keys_by_mesh = {t.device_mesh: key for key, t in tensors.items() if is_dtensor(t)}
    for mesh, key in keys_by_mesh.items():
        holding = sorted(mesh.mesh.flatten().tolist())
        saving = (
            sorted(dist.get_process_group_ranks(comm.group)) if comm.group else [dist.get_rank()]
        )
        if holding != saving:
            raise ShardwrightError(
                f"cannot save '{key}': it lies on ranks {holding}, but ranks {saving} save the "
                "checkpoint. Give fully_shard a mesh of the ranks that share the tables."
            )


def _local_parts(
    tensors: Mapping[str, Tensor], comm: Communicator, *, copy: bool
) -> dict[str, LocalParts]:
    """What this rank writes of `tensors`, and its random state. Collective."""
    local_parts = dynamic_parts(tensors, comm)
    for key, tensor in tensors.items():
        if key not in local_parts:
            local_parts[key] = to_write(tensor, first_rank=comm.rank == 0, copy=copy)
    accelerator = accelerator_of(tensors.values(), comm)
    for key, random_state in random_states(comm.rank, accelerator).items():
        local_parts[key] = to_write(random_state, first_rank=True, copy=False)
    if accelerator is not None:  # the writer's thread may read on another stream than this
        torch.accelerator.synchronize(accelerator)
    return local_parts


class Saving:
    """A save under way. In the `background`, it writes a copy, and training can go on.

    It is `busy` while this rank writes its files into a hidden folder. It then waits for `finish`,
    which adds the manifest and renames the folder, or removes the folder if a rank has failed.

    `leaders` has the first rank of each group that sees the same `path`. With several groups, each
    folder gets only its ranks' files, and rank 0's the assets and the manifest too.
    """

    def __init__(
        self,
        path: Path,
        state: Mapping[str, Any],
        comm: Communicator,
        assets: Sequence[Path] = (),
        *,
        background: bool = False,
        leaders: Sequence[int] = (0,),
    ) -> None:
        self._path = path
        self._comm = comm
        self._assets = assets
        self._leaders = leaders
        self._partial = path.with_name(f".{path.name}.partial")
        tensors: dict[str, Tensor] = {}
        with comm.raising_on_all_ranks(), self._reporting_os_errors():
            self._outline = {
                key: flatten_state(state_of(value), tensors, key) for key, value in state.items()
            }
            if HEADER_METADATA in tensors:
                raise ShardwrightError(f"safetensors reserves '{HEADER_METADATA}': rename that key")
            _check_meshes(tensors, comm)
            if comm.rank in leaders:
                self._make_partial_folder()

        # A copy of a cached table would not fit, and a dynamic one has no fixed rows to copy.
        if any(
            isinstance(t, ShardedTensor) and t.table.remapped and t.live for t in tensors.values()
        ):
            background = False
        local_parts = _local_parts(tensors, comm, copy=background)
        self._entries = {  # for the manifest, as yet without their chunks
            key: {
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                **tensor.metadata,
            }
            for key, tensor in local_parts.items()
        }
        writer = ThreadPoolExecutor(1)
        self._written: Future[Written] = writer.submit(
            write_files, local_parts, self._partial, comm.rank
        )
        writer.shutdown(wait=not background)

    @property
    def busy(self) -> bool:
        return not self._written.done()

    def finish(self) -> None:
        """Wait for all ranks' files, and make the checkpoint visible. Collective."""
        try:
            with self._comm.raising_on_all_ranks(), self._reporting_os_errors():
                chunks, files = self._written.result()
                local_entries = {
                    key: entry | {"chunks": chunks.get(key, [])}
                    for key, entry in self._entries.items()
                    if key in chunks or self._comm.rank == 0
                }
            written_by_rank = self._comm.all_gather_json({"tensors": local_entries, "files": files})
            with self._comm.raising_on_all_ranks(), self._reporting_os_errors():
                if self._comm.rank == 0:
                    self._write_manifest(written_by_rank)
                if self._comm.rank in self._leaders:
                    fsync(self._partial)
                    self._partial.rename(self._path)
                    fsync(self._path.parent)
        except ShardwrightError:
            shutil.rmtree(self._partial, ignore_errors=True)
            raise

    def _make_partial_folder(self) -> None:
        if self._path.exists():
            raise ShardwrightError(
                f"{self._path} exists already: save each checkpoint under a new name"
            )
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)

    def _write_manifest(self, written_by_rank: list[dict[str, Any]]) -> None:
        """On rank 0: write the assets and the manifest."""
        tensors: dict[str, Any] = {}
        files: dict[str, Any] = {}
        for rank, written in enumerate(written_by_rank):
            is_here = all((self._partial / name).exists() for name in written["files"])
            if not is_here and len(self._leaders) == 1:
                raise ShardwrightError(f"rank {rank} does not share the folder {self._path.parent}")
            files |= written["files"]
            for key, entry in written["tensors"].items():
                merged = tensors.setdefault(key, entry | {"chunks": []})
                merged["chunks"] += entry["chunks"]
        if self._assets:
            folder = self._partial / "assets"
            folder.mkdir()
            for asset in self._assets:
                fsync(shutil.copyfile(asset, folder / asset.name))
            fsync(folder)
        assets = {asset.name: file_digest(asset) for asset in self._assets}
        content = {"world_size": self._comm.size, "state": self._outline, "assets": assets}
        write_manifest(self._partial, content | {"files": files, "tensors": tensors})

    def _reporting_os_errors(self) -> AbstractContextManager[None]:
        return file_errors(
            f"cannot write the checkpoint {self._path}", "Earlier checkpoints are unharmed."
        )
