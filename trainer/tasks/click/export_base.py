"""The export that a delta starts from, which may itself be a delta of another."""

import json
import os
import posixpath
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.trainer.remote.downloads import local_copy
from shardwright.trainer.tasks.click.standalone.network import load_tables, read_description
from shardwright.trainer.tasks.click.standalone.table_rows import TableRows
from shardwright.urls import is_url, split_options

_KEY = "export.since"
_LONGEST_CHAIN = 10_000  # a longer one is a circle
_ADVICE = "Leave export.since out, for a whole export."


class Base(NamedTuple):
    about: dict[str, Any]  # its model.json
    tables: dict[str, TableRows]
    chain: list[tuple[Path, dict[str, Any]]]  # each folder and model.json, from the whole export on

    def new_words(self, file: str, table: str, words: list[str | None]) -> list[str | None]:
        """Those of a table's vocabulary that follow the base's."""
        known = []
        for folder, about in self.chain:
            if file not in about["file_bytes"]:
                raise refusal("it is of a model with other tables")
            known += json.loads((folder / file).read_text())
        if words[: len(known)] != known:
            raise refusal(f"this run does not continue it: the ids of '{table}' have other rows")
        return words[len(known) :]


def read_base(location: str) -> Base:
    """Each delta says where its own base lay. All must still be there."""
    chain = [read_export(location)]
    while wanted := chain[0][1]["base"]:
        location = _resolved(wanted["location"], location)
        chain.insert(0, read_export(location))
        if chain[0][1]["id"] != wanted["id"] or len(chain) > _LONGEST_CHAIN:
            raise refusal(f"{location} is not the export that the next delta was made from")
    tables = None
    for folder, about in chain:
        tables = load_tables(folder, about, tables)
    assert tables is not None
    return Base(chain[-1][1], tables, chain)


def refusal(reason: str) -> ShardwrightError:
    return ShardwrightError(f"{_KEY}: {reason}. {_ADVICE}")


def relative_location(base: str, delta: str) -> str:
    """Where `base` is, as the delta at `delta` is to remember it, so that both may move."""
    if not is_url(base):
        base = os.path.realpath(Path(base).expanduser())
        return base if is_url(delta) else os.path.relpath(base, os.path.realpath(delta))
    place, _ = split_options(base)
    same_bucket = place.split("/")[:3] == delta.split("/")[:3]
    return posixpath.relpath(place, delta) if same_bucket else base


def _resolved(base: str, delta: str) -> str:
    if is_url(base) or os.path.isabs(base):
        return base
    if not is_url(delta):
        return os.path.realpath(Path(delta).expanduser() / base)
    place, options = split_options(delta)
    scheme, _, path = place.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(path, base))}{options}"


def read_export(location: str) -> tuple[Path, dict[str, Any]]:
    """Its folder, which for a URL is a copy, and its model.json."""
    folder = Path(local_copy(location, _KEY, None) if is_url(location) else location).expanduser()
    if not (folder / "model.json").is_file():
        raise refusal(f"there is no export in {location}")
    try:
        return folder, read_description(folder)
    except OSError as error:
        raise refusal(str(error)) from None
    except (ValueError, LookupError, TypeError):
        raise refusal(f"{location} is of another format, whose predictor takes no delta") from None
