"""Writing a checkpoint, which appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.checkpoint.chunk_files import Chunk, write_pieces
from shardwright.sharding.checkpoint.flatten import flatten_state
from shardwright.sharding.checkpoint.manifest import file_digest, write_manifest
from shardwright.sharding.checkpoint.pieces import to_write
from shardwright.sharding.checkpoint.streamed import dynamic_pieces, is_streamed
from shardwright.sharding.comm.communicator import Communicator, default_device
from shardwright.sharding.state_dict import walk


def save_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    """Save `state` into the new folder `path`, which all ranks must be able to reach. Collective.

    >>> sw.save_checkpoint(f"saved/{step}", {"model": model, "optimizer": optimizer, "step": step})

    A value is anything with a `state_dict()`, or plain data. Each rank writes its own shards and
    its random state; all else is taken from rank 0.
    """
    Saving(Path(path), state, Communicator(default_device())).finish()


def unwrapped(value: Any) -> Any:
    return next(walk(value))[1] if isinstance(value, nn.Module) else value


def state_of(value: Any) -> Any:
    return unwrapped(value).state_dict() if hasattr(value, "state_dict") else value


class Saving:
    """A save under way. In the `background`, it writes a copy, and training can go on."""

    def __init__(
        self,
        path: Path,
        state: Mapping[str, Any],
        comm: Communicator,
        assets: Sequence[Path] = (),
        *,
        background: bool = False,
    ) -> None:
        self._path, self._comm, self._assets = path, comm, assets
        self._partial = path.with_name(f".{path.name}.partial")
        tensors: dict[str, Tensor] = {}
        with comm.raising_on_all_ranks(), self._writing():
            self._outline = {
                key: flatten_state(state_of(value), tensors, key) for key, value in state.items()
            }
            if comm.rank == 0:
                if path.exists():
                    raise ShardwrightError(
                        f"{path} exists already: save each checkpoint under a new name"
                    )
                shutil.rmtree(self._partial, ignore_errors=True)
                self._partial.mkdir(parents=True)
        # A copy of a table on disk would not fit, and a dynamic one has no fixed rows to copy.
        background &= not any(is_streamed(tensor) for tensor in tensors.values())
        pieces, notes = dynamic_pieces(tensors, comm)
        for key in [key for key in tensors if key not in pieces]:
            pieces[key] = to_write(tensors[key], first_rank=comm.rank == 0, copy=background)
        tensors[random := f"/random/{comm.rank}"] = torch.get_rng_state()
        pieces[random] = to_write(tensors[random], first_rank=True, copy=False)
        self._kinds = {
            key: {"shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")}
            | notes.get(key, {})
            for key, t in pieces.items()
        }
        writer = ThreadPoolExecutor(1)
        self._written: Future[dict[str, list[Chunk]]] = writer.submit(
            write_pieces, pieces, self._partial / f"rank_{comm.rank}.bin"
        )
        writer.shutdown(wait=not background)

    @property
    def busy(self) -> bool:
        return not self._written.done()

    def finish(self) -> None:
        """Wait for all ranks' files, and make the checkpoint visible. Collective."""
        try:
            with self._comm.raising_on_all_ranks():
                chunks = self._written.result()
                own = {
                    key: kind | {"chunks": chunks.get(key, [])}
                    for key, kind in self._kinds.items()
                    if key in chunks or self._comm.rank == 0
                }
            everyones = self._comm.all_gather_json(own)
            with self._comm.raising_on_all_ranks(), self._writing():
                if self._comm.rank == 0:
                    self._commit(everyones)
        except ShardwrightError:
            shutil.rmtree(self._partial, ignore_errors=True)
            raise

    def _commit(self, everyones: list[dict[str, Any]]) -> None:
        tensors: dict[str, Any] = {}
        for rank, entries in enumerate(everyones):
            if not (self._partial / f"rank_{rank}.bin").exists():
                raise ShardwrightError(f"rank {rank} does not share the folder {self._path.parent}")
            for key, entry in entries.items():
                tensors.setdefault(key, entry | {"chunks": []})["chunks"] += entry["chunks"]
        for asset in self._assets:
            (self._partial / "assets").mkdir(exist_ok=True)
            _flush(shutil.copyfile(asset, self._partial / "assets" / asset.name))
        assets = {asset.name: file_digest(asset) for asset in self._assets}
        content = {"world_size": self._comm.size, "state": self._outline, "assets": assets}
        write_manifest(self._partial, content | {"tensors": tensors})
        _flush(self._partial)
        self._partial.rename(self._path)
        _flush(self._path.parent)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardwrightError(
                f"cannot write the checkpoint {self._path}: {error.strerror}"
            ) from None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
