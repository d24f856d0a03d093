"""Finding input files, and the files that say how an earlier run read its own."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.sharding.checkpoint.manifest import file_digest

# What Spark, macOS and the authors of data sets leave beside the data.
_NOT_DATA = re.compile(r"^[._]|^(readme|licen[cs]e)(\.\w+)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Reuse:
    """Read data with the vocabularies and scaling of an earlier run."""

    assets: Path
    scoring: bool = False  # all rows are evaluation rows
    labelled: bool = True
    held_out: bool = False  # the data is the run's own, and its held-out rows are to be scored
    growing: bool = False  # new ids get rows
    held_keys: dict[str, int] = field(default_factory=dict)  # by dynamic table, if `growing`


def find_files(pattern: str, key: str) -> list[Path]:
    """The files that a file name, folder or glob stands for, with day_2 before day_10.

    `key` is the config key that holds the pattern, for the error message.
    """
    path = Path(pattern).expanduser()
    if path.is_dir():
        matches = _inside(path)
    elif path.exists():
        matches = [path]
    else:
        matches = [Path(name) for name in glob.glob(str(path), recursive=True)]
        if all(match.is_dir() for match in matches):  # as days/date=2024-* matches
            matches = list({file for folder in matches for file in _inside(folder)})
    files = [file for file in matches if file.is_file()]
    if not files:
        problem = "holds no files" if path.exists() else "does not exist"
        raise ShardwrightError(f"{key}: '{pattern}' {problem}")
    return sorted(files, key=natural_sort_key)


def _inside(folder: Path) -> list[Path]:
    return [
        file
        for file in folder.rglob("*")
        if not any(map(_NOT_DATA.search, file.relative_to(folder).parts))
    ]


def natural_sort_key(file: Path | str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file))


def assets_of(folder: Path) -> tuple[Path, ...]:
    """The files of a prepared folder that are needed to read new data the same way."""
    return tuple(sorted(file for file in folder.iterdir() if file.suffix in (".json", ".arrow")))


def reuse_request(reuse: Reuse | None) -> dict[str, Any]:
    """What `reuse` adds to a request for `cache.prepared`.

    The assets' digests are included, since their folder may be reused for other content.
    """
    if reuse is None:
        return {}
    digests = [file_digest(file) for file in assets_of(reuse.assets)]
    request = {
        "assets": str(reuse.assets.resolve()),
        "digests": digests,
        "scoring": reuse.scoring,
        "labelled": reuse.labelled or not reuse.scoring,
    }
    if reuse.held_out:  # the request is the cache's key, so a default stays out of it
        request["held_out"] = True
    if reuse.growing:
        request |= {"growing": True, "held_keys": reuse.held_keys}
    return request
