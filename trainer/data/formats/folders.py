"""What a file's folders say of it: Hive partitions and Delta tables. This loads no Arrow."""

import functools
import re
from pathlib import Path
from urllib.parse import unquote

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.files import find_files

_DELTA_LOG = "_delta_log"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(path: Path) -> dict[str, str]:
    """The columns that folders such as `country=DE` give to each row of the file."""
    partition = {}
    for folder in path.absolute().parent.parts:
        if match := re.fullmatch(r"([^=]+)=(.*)", folder):
            partition[unquote(match[1])] = "" if match[2] == _HIVE_NULL else unquote(match[2])
    return partition


def is_delta_commit(path: Path) -> bool:
    return path.parent.name == _DELTA_LOG and re.fullmatch(r"\d+\.json", path.name) is not None


def find_tables(pattern: str, key: str) -> list[Path]:
    """As `find_files`, but the files of a Delta table give way to the last commit in its log.

    Only the log knows which of them are current.
    """
    given = Path(pattern).expanduser()
    files = find_files(pattern, key)
    if given.is_file():
        return files

    @functools.cache
    def table_of(folder: Path) -> Path | None:
        if (folder / _DELTA_LOG).is_dir():
            return folder
        return None if folder == folder.parent else table_of(folder.parent)

    found: dict[Path, Path] = {}  # by the file or table that it stands for
    for file in files:
        table = table_of(file.absolute().parent)
        if table is None:
            found[file] = file
        elif table not in found:
            if table in given.absolute().parents:
                raise ShardwrightError(
                    f"{key}: '{pattern}' is part of a Delta table, and may hold rows that were "
                    f"replaced or deleted. Give the whole table: {table}"
                )
            found[table] = _last_commit(table, key)
    return list(found.values())


def _last_commit(table: Path, key: str) -> Path:
    commits = list(filter(is_delta_commit, (table / _DELTA_LOG).iterdir()))
    if not commits:
        raise ShardwrightError(f"{key}: the log of the Delta table {table} holds no commit")
    return max(commits, key=lambda commit: int(commit.stem))
