"""The names of Criteo's columns and NumPy files. Ranks need these, and should not load Arrow."""

import re
from pathlib import Path

from shardwright.errors import ShardwrightError

COUNTS = tuple(f"int_{number}" for number in range(13))
IDS = tuple(f"cat_{number}" for number in range(26))

_ARRAYS = r"(.*)_(dense\.npy|labels\.npy|sparse\w*\.np[yz])"
_ID_FILES = ("sparse_multi_hot.npz", "sparse_contig_freq.npy", "sparse.npy")  # by preference


def array_files(files: list[Path]) -> list[Path]:
    """If there are NumPy files, each day's `_dense.npy` and the files that are read with it."""
    matches = ((file, re.fullmatch(_ARRAYS, file.name)) for file in files)
    days = dict.fromkeys(file.with_name(match[1]) for file, match in matches if match)
    return [file for day in days for file in companions(day)]


def companions(day: Path) -> list[Path]:
    """A day's dense file, its file of ids and, if it has one, its file of labels."""

    def day_file(suffix: str) -> Path:
        return day.with_name(f"{day.name}_{suffix}")

    id_files = [day_file(suffix) for suffix in _ID_FILES]
    id_file = next(filter(Path.exists, id_files), id_files[-1])
    files = [day_file("dense.npy"), id_file]
    for file in files:
        if not file.exists():
            raise ShardwrightError(f"{file} is missing: a day has dense, sparse and labels files")
    labels = day_file("labels.npy")
    if labels.exists():
        files.append(labels)
    return files
