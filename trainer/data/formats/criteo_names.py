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
    days = {f.with_name(m[1]): None for f in files if (m := re.fullmatch(_ARRAYS, f.name))}
    return [file for day in days for file in companions(day)]


def companions(day: Path) -> list[Path]:
    dense, labels, *ids = (
        day.with_name(f"{day.name}_{end}") for end in ("dense.npy", "labels.npy", *_ID_FILES)
    )
    found = [dense, next(filter(Path.exists, ids), ids[-1])]
    for file in found:
        if not file.exists():
            raise ShardwrightError(f"{file} is missing: a day has dense, sparse and labels files")
    return found + [labels] * labels.exists()
