"""List the prepared data and the downloads in the cache, or remove those that no job is using."""

import argparse
import time
from collections.abc import Sequence

from shardwright.errors import ShardwrightError, counted
from shardwright.file_io import file_errors
from shardwright.launch.arguments import Parser
from shardwright.trainer import cache_entries
from shardwright.trainer.cache_entries import CacheEntry
from shardwright.units import format_size

_DAY = 24 * 3600
_KEY = "data.cache_dir="


def main(argv: Sequence[str]) -> int:
    arguments = _parse(argv)
    cache = cache_entries.cache_folder(arguments.folder)
    with file_errors(f"cannot read {cache}"):
        entries = cache_entries.entries(cache)
    now = time.time()
    removed = []
    for entry in entries:
        state = "in use" if entry.in_use else "unused"
        if arguments.prune and entry.last_used <= now - (arguments.older_than or 0) * _DAY:
            with file_errors(f"cannot remove {entry.folder}"):
                state = "removed" if cache_entries.remove(entry.folder) else "in use"
        if state == "removed":
            removed.append(entry)
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        source = "".join(each if each.isprintable() else "?" for each in entry.source)
        size = format_size(entry.size)
        print(f"{last_used}  {size:>10}  {state:<7}  {entry.folder.name:<33}  {source}".rstrip())
    if arguments.prune:
        print(f"Removed {_total(removed)}.")
    print(f"{cache} holds {_total([entry for entry in entries if entry not in removed])}.")
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="shardwright cache", description=__doc__)
    parser.add_argument("folder", nargs="?", metavar=f"{_KEY}DIR", help="default: as for training")
    parser.add_argument("--prune", action="store_true", help="remove what no job is using")
    parser.add_argument("--older-than", type=float, metavar="DAYS", help="and has used for so long")
    arguments = parser.parse_args(argv)
    if arguments.folder is not None:
        if not arguments.folder.startswith(_KEY):
            raise ShardwrightError(f"'{arguments.folder}': give --prune, or {_KEY}DIR")
        arguments.folder = arguments.folder.removeprefix(_KEY)
    if arguments.older_than is not None and not (arguments.prune and arguments.older_than >= 0):
        raise ShardwrightError("--older-than takes 0 days or more, and goes with --prune")
    return arguments


def _total(entries: list[CacheEntry]) -> str:
    return f"{counted(len(entries), 'folder')}, {format_size(sum(e.size for e in entries))}"
