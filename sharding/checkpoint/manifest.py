"""checkpoint.json: what a checkpoint holds, and where. Its first line is the digest of the rest."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.file_io import explain

FORMAT_VERSION = 2
NAME = "checkpoint.json"


def damaged(path: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint is damaged: {path} {problem}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A checkpoint's file that is missing is damage. One that we may not read is not."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise damaged(path, "is missing") from None
    except OSError as error:
        raise explain(error, f"cannot read {path}") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    # The digest line opens the JSON object, so the body goes without its opening brace.
    body = json.dumps({"format_version": FORMAT_VERSION, **content})[1:].encode()
    with (folder / NAME).open("wb") as file:
        file.write(_digest_line(body) + b"\n" + body)
        file.flush()
        os.fsync(file.fileno())


def refuse_stock_checkpoint(folder: Path) -> None:
    """One that `dcp.save` wrote is no damaged one of ours. Its .metadata is never opened."""
    if os.path.exists(folder / ".metadata") and not os.path.exists(folder / NAME):
        raise ShardwrightError(
            f"{folder} was written by torch.distributed.checkpoint, whose .metadata is a pickle, "
            "and Shardwright loads none. If you trust it, call dcp.load on the sharded model's "
            "state dict, with planner=sw.TorchRecLoadPlanner() if TorchRec saved it."
        )


def read_manifest(folder: Path) -> dict[str, Any]:
    refuse_stock_checkpoint(folder)
    with reading(folder / NAME):
        if not folder.is_dir():
            raise ShardwrightError(f"there is no checkpoint at {folder}")
        text = (folder / NAME).read_bytes()
    first_line, _, body = text.partition(b"\n")
    if first_line != _digest_line(body):
        raise damaged(folder / NAME, "does not match its digest")
    manifest: dict[str, Any] = json.loads(text)
    if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ShardwrightError(
            f"{folder} has format_version {manifest['format_version']}, and this release reads "
            f"up to {FORMAT_VERSION}: upgrade Shardwright"
        )
    return manifest


def check_assets(folder: Path, manifest: dict[str, Any]) -> None:
    for name, digest in manifest["assets"].items():
        path = folder / "assets" / Path(name).name
        with reading(path):
            if not path.is_file() or file_digest(path) != digest:
                raise damaged(path, "is missing or changed")


def check_headers(folder: Path, manifest: dict[str, Any], rank: int, world_size: int) -> None:
    """Check this rank's share of the safetensors files. Only other readers need their headers."""
    for name, entry in list(manifest.get("files", {}).items())[rank::world_size]:
        path = folder / Path(name).name
        with reading(path), path.open("rb") as file:
            header = file.read(entry["header_size"])
            size = file.seek(0, os.SEEK_END)
        if size < entry["size"]:
            raise damaged(path, "is cut short")
        if size > entry["size"] or xxhash.xxh3_64_hexdigest(header) != entry["header_digest"]:
            raise damaged(path, "has changed")


def _digest_line(body: bytes) -> bytes:
    return b'{"digest": "%s",' % xxhash.xxh3_64_hexdigest(body).encode()
