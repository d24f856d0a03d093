"""An entry of the cache: a folder of prepared files, and two that tell whether it is whole.

digest  of the data, by which a run knows it again
sizes   JSON: the bytes of each other file
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from shardwright.file_io import fsync, replacing


def seal(folder: Path, undigested: Collection[str]) -> None:
    """Add the digest, which leaves out the files in `undigested`, and the sizes. Flush all."""
    (folder / "digest").write_text(_digest(folder, undigested))
    for file in folder.iterdir():
        fsync(file)
    _write_sizes(folder)
    fsync(folder)


def is_whole(folder: Path) -> bool:
    """Whether the entry exists, and none of its files is missing or cut short."""
    try:
        sizes = json.loads((folder / "sizes").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return _matches_digest(folder)
    return are_whole(folder, sizes)


def are_whole(folder: Path, sizes: Mapping[str, int]) -> bool:
    """Whether each of these files in `folder` has at least so many bytes."""
    try:
        return all((folder / name).stat().st_size >= size for name, size in sizes.items())
    except FileNotFoundError:
        return False


def _matches_digest(folder: Path) -> bool:
    """Check an entry that has no sizes, by reading it whole, once.

    Click data under version 1 of the rules for ids may have been written without sizes. Click data
    with unknown.json never matches, and is prepared anew: only its sizes vouch for that file.
    """
    is_click_data = (folder / "summary.txt").exists()
    undigested = ("meta.json", "summary.txt") if is_click_data else ()
    try:
        json.loads((folder / "meta.json").read_bytes())
        if (folder / "digest").read_text() != _digest(folder, undigested):
            return False
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    with suppress(OSError):  # a cache that is read-only still serves
        _write_sizes(folder)
    return True


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.name != "sizes")


def _digest(folder: Path, undigested: Collection[str]) -> str:
    digest = xxhash.xxh3_128()
    for file in _files(folder):
        if file.name != "digest" and file.name not in undigested:
            with file.open("rb") as content:
                while block := content.read(2**22):
                    digest.update(block)
    return digest.hexdigest()


def _write_sizes(folder: Path) -> None:
    sizes = {file.name: file.stat().st_size for file in _files(folder)}
    with replacing(folder / "sizes") as partial:
        partial.write_text(json.dumps(sizes))
