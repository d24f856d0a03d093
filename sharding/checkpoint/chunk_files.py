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

from shardwright.sharding.checkpoint.local_chunks import LocalChunks
from shardwright.sharding.checkpoint.manifest import damaged, reading
from shardwright.sharding.comm.shared_memory import as_bytes

# A chunk's entry in the manifest: its "file", its byte offset there ("at"), its "digest", the index
# of its first value in the whole tensor ("start"), and its "shape".
Chunk = dict[str, Any]


def write_local_chunks(tensors: dict[str, LocalChunks], path: Path) -> dict[str, list[Chunk]]:
    """Write this rank's file, and return each tensor's chunks in it."""
    writer = _Writer(path)
    planner = _LocalSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with _unwrapping_errors():
        dcp.save(dict(tensors), storage_writer=writer, planner=planner, no_dist=True)
    return writer.chunks


def read_local_chunks(
    tensors: dict[str, LocalChunks], folder: Path, stored: dict[str, Any]
) -> None:
    """Fill `tensors` from the chunks that overlap them, however they were sharded."""
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    reader = _Reader(folder, {key: stored[key] for key in tensors})
    with _unwrapping_errors():
        dcp.load(dict(tensors), storage_reader=reader, planner=planner, no_dist=True)


def read_chunks(
    folder: Path, key: str, stored: dict[str, Any], rows: tuple[int, int] | None = None
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield ([first row, first column], values [height, width]) for each chunk of a matrix.

    `rows`, a (start, stop) range, limits that to the chunks that overlap it.
    """
    for chunk in sorted(stored["chunks"], key=lambda chunk: chunk["start"]):
        top = chunk["start"][0]
        if rows is None or (top < rows[1] and rows[0] < top + chunk["shape"][0]):
            values = torch.empty(chunk["shape"], dtype=dtype_of(stored))
            yield chunk["start"], _read_chunk_into(values, folder, key, chunk)


def dtype_of(stored: dict[str, Any]) -> torch.dtype:
    dtype = getattr(torch, stored["dtype"])
    assert isinstance(dtype, torch.dtype)
    return dtype


@contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """Raise the cause in place of the checkpointer's wrapper."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as wrapper:
        ((error, _),) = wrapper.failures.values()
        raise error from None


def _completed_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _raw_bytes(tensor: Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


class _LocalSavePlanner(dcp.DefaultSavePlanner):
    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Metadata]:
        return all_plans, Metadata({})  # the default would object that one rank covers only a part


class _UncoordinatedStorage:
    """The steps that a storage with no coordination between ranks passes over."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class _Writer(_UncoordinatedStorage, dcp.StorageWriter):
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
                raw = _raw_bytes(values.cpu().contiguous())
                chunk = {
                    "file": self._path.name,
                    "at": file.tell(),
                    "digest": xxhash.xxh3_64_hexdigest(raw),
                    "start": list(item.index.offset),
                    "shape": list(values.shape),
                }
                self.chunks.setdefault(item.index.fqn, []).append(chunk)
                file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        return _completed_future([])


class _Reader(_UncoordinatedStorage, dcp.StorageReader):
    def __init__(self, folder: Path, stored: dict[str, Any]) -> None:
        self._folder = folder
        self._stored = stored

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None: ...

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({key: _tensor_metadata(entry) for key, entry in self._stored.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            key = item.storage_index.fqn
            target = planner.resolve_tensor(item)
            chunk = self._stored[key]["chunks"][item.storage_index.index]
            if list(target.shape) == chunk["shape"] and target.is_contiguous() and target.is_cpu:
                _read_chunk_into(target, self._folder, key, chunk)
            else:
                values = torch.empty(chunk["shape"], dtype=dtype_of(self._stored[key]))
                spans = zip(item.storage_offsets, item.lengths, strict=True)
                overlap = tuple(slice(offset, offset + length) for offset, length in spans)
                _read_chunk_into(values, self._folder, key, chunk)
                target.copy_(values[overlap])
        return _completed_future(None)


def _tensor_metadata(entry: dict[str, Any]) -> TensorStorageMetadata:
    """A tensor's entry in the manifest, in the form that the checkpointer takes."""
    chunks = [
        ChunkStorageMetadata(torch.Size(chunk["start"]), torch.Size(chunk["shape"]))
        for chunk in entry["chunks"]
    ]
    properties = TensorProperties(dtype_of(entry))
    return TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)


def _read_chunk_into(values: Tensor, folder: Path, key: str, chunk: Chunk) -> Tensor:
    """Fill and return `values`, a contiguous CPU tensor of the chunk's shape. Checks the digest."""
    path = folder / Path(chunk["file"]).name
    raw = _raw_bytes(values)
    with reading(path), path.open("rb") as file:
        file.seek(chunk["at"])
        if file.readinto(raw) != len(raw):
            raise damaged(path, "is cut short")
    if xxhash.xxh3_64_hexdigest(raw) != chunk["digest"]:
        raise damaged(path, f"has changed in '{key}'")
    return values
