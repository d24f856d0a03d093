"""The checkpointer's storage: a file of raw chunks for each rank, each chunk with a digest.

Every rank runs the checkpointer by itself, since between ranks it would send pickles too.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.futures import Future

from shardwright.errors import ShardwrightError
from shardwright.sharding.checkpoint.manifest import damaged
from shardwright.sharding.checkpoint.pieces import Pieces
from shardwright.sharding.comm.shared_memory import as_bytes

Chunk = dict[str, Any]  # file, at, start, shape, digest


def write_pieces(tensors: dict[str, Pieces], path: Path) -> dict[str, list[Chunk]]:
    """Write this rank's file, and return each tensor's chunks in it."""
    writer = _Writer(path)
    planner = _OwnPartPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _plain_errors("write", path):
        dcp.save(dict(tensors), storage_writer=writer, planner=planner, no_dist=True)
    return writer.chunks


def read_pieces(tensors: dict[str, Pieces], folder: Path, stored: dict[str, Any]) -> None:
    """Fill `tensors` from the chunks that overlap them, however they were sharded."""
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    reader = _Reader(folder, {key: stored[key] for key in tensors})
    with _plain_errors("read", folder):
        dcp.load(dict(tensors), storage_reader=reader, planner=planner, no_dist=True)


def read_chunks(
    folder: Path, key: str, stored: dict[str, Any], rows: tuple[int, int] | None = None
) -> Iterator[tuple[list[int], Tensor]]:
    """Where each chunk of a matrix starts, and its values: of all, or those with any of `rows`."""
    for chunk in sorted(stored["chunks"], key=lambda chunk: chunk["start"]):
        top = chunk["start"][0]
        if rows is None or (top < rows[1] and rows[0] < top + chunk["shape"][0]):
            values = torch.empty(chunk["shape"], dtype=dtype_of(stored))
            yield chunk["start"], _fill(values, folder, key, chunk)


def dtype_of(stored: dict[str, Any]) -> torch.dtype:
    dtype = getattr(torch, stored["dtype"])
    assert isinstance(dtype, torch.dtype)
    return dtype


@contextmanager
def _plain_errors(verb: str, path: Path) -> Iterator[None]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as wrapper:
        ((error, _),) = wrapper.failures.values()
        if isinstance(error, OSError):
            raise ShardwrightError(
                f"cannot {verb} the checkpoint {path}: {error.strerror}"
            ) from None
        raise error from None


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _raw(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


class _OwnPartPlanner(dcp.DefaultSavePlanner):
    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Metadata]:
        return all_plans, Metadata({})  # the default would object that one rank covers only a part


class _Alone:
    """The steps that a storage with no coordination between ranks passes over."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _Writer(_Alone, dcp.StorageWriter):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.chunks: dict[str, list[Chunk]] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def finish(self, metadata: Metadata, results: Any) -> None: ...

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        with self._path.open("wb") as file:
            for item in plan.items:
                values = planner.resolve_data(item)
                assert isinstance(values, Tensor) and item.index.offset is not None
                raw = _raw(values.cpu().contiguous())
                chunk = {
                    "file": self._path.name,
                    "at": file.tell(),
                    "digest": xxhash.xxh3_64_hexdigest(raw),
                }
                place = {"start": list(item.index.offset), "shape": list(values.shape)}
                self.chunks.setdefault(item.index.fqn, []).append(chunk | place)
                file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        return _done([])


class _Reader(_Alone, dcp.StorageReader):
    def __init__(self, folder: Path, stored: dict[str, Any]) -> None:
        self._folder, self._stored = folder, stored

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None: ...

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {
                key: TensorStorageMetadata(
                    TensorProperties(dtype_of(entry)),
                    torch.Size(entry["shape"]),
                    [
                        ChunkStorageMetadata(torch.Size(c["start"]), torch.Size(c["shape"]))
                        for c in entry["chunks"]
                    ],
                )
                for key, entry in self._stored.items()
            }
        )

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            key, target = item.storage_index.fqn, planner.resolve_tensor(item)
            chunk = self._stored[key]["chunks"][item.storage_index.index]
            if list(target.shape) == chunk["shape"] and target.is_contiguous() and target.is_cpu:
                _fill(target, self._folder, key, chunk)
            else:
                values = torch.empty(chunk["shape"], dtype=dtype_of(self._stored[key]))
                spans = zip(item.storage_offsets, item.lengths, strict=True)
                own = tuple(slice(at, at + length) for at, length in spans)
                target.copy_(_fill(values, self._folder, key, chunk)[own])
        return _done(None)


def _fill(values: Tensor, folder: Path, key: str, chunk: Chunk) -> Tensor:
    path, raw = folder / Path(chunk["file"]).name, _raw(values)
    if not path.is_file():
        raise damaged(path, "is missing")
    with path.open("rb") as file:
        file.seek(chunk["at"])
        if file.readinto(raw) != len(raw):
            raise damaged(path, "is cut short")
    if xxhash.xxh3_64_hexdigest(raw) != chunk["digest"]:
        raise damaged(path, f"has changed in '{key}'")
    return values
