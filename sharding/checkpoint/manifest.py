"""checkpoint.json: what a checkpoint holds, and where. Its first line is the digest of the rest."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from shardwright.errors import DamagedCheckpointError, ShardwrightError
from shardwright.file_io import explain

FORMAT_VERSION = 1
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
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    # The digest line opens the JSON object, so the body goes without its opening brace.
    body = json.dumps({"format_version": FORMAT_VERSION, **content})[1:].encode()
    with (folder / NAME).open("wb") as file:
        file.write(_digest_line(body) + b"\n" + body)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> dict[str, Any]:
    with reading(folder / NAME):
        if not folder.is_dir():
            raise ShardwrightError(f"there is no checkpoint at {folder}")
        text = (folder / NAME).read_bytes()
    first_line, _, body = text.partition(b"\n")
    if first_line != _digest_line(body):
        raise damaged(folder / NAME, "does not match its digest")
    manifest: dict[str, Any] = json.loads(text)
    if manifest["format_version"] != FORMAT_VERSION:
        raise ShardwrightError(
            f"{folder} has format_version {manifest['format_version']}, and this release reads "
            f"{FORMAT_VERSION}: upgrade Shardwright"
        )
    return manifest


def check_assets(folder: Path, manifest: dict[str, Any]) -> None:
    for name, digest in manifest["assets"].items():
        path = folder / "assets" / Path(name).name
        with reading(path):
            if not path.is_file() or file_digest(path) != digest:
                raise damaged(path, "is missing or changed")


def _digest_line(body: bytes) -> bytes:
    return b'{"digest": "%s",' % xxhash.xxh3_64_hexdigest(body).encode()
