"""Prepares click data in three stages: read files into pieces, learn from them, write records.

click/prepared.py describes the result. Each stage is tasks that workers share: see task_queue.py.
"""

import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shardwright.conf.schema import AnyClickFiles, ClickFiles
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.click.encode import parsing, roles
from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.encode.writing import Writer
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.click.recipe import Recipe, Roles, given_roles, label_of, recipe_for
from shardwright.trainer.data.click.rows import held_out
from shardwright.trainer.data.formats.detect import open_source
from shardwright.trainer.data.formats.source import Block, Source, find_columns, plain, reading
from shardwright.trainer.data.prepare.arrays import save_arrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue, serve


def encode(request: dict[str, Any], files: list[Path], queue: FileTaskQueue) -> None:
    """Do this worker's share of a request that `prepared.order_for` made."""
    config: ClickFiles = TypeAdapter(AnyClickFiles).validate_python(request["config"])
    assets = Path(request["assets"]) if "assets" in request else None
    labelled = request.get("labelled", True)
    train_key = "input" if request.get("scoring") else "data.path"
    groups = {  # the files, by the config key that names them
        train_key: files[: request["train_files"]],
        "data.eval_path": files[request["train_files"] :],
    }
    survey = queue.once("roles", partial(_survey, config, groups, assets, labelled))
    column_roles = Roles(**{role: tuple(names) for role, names in survey["roles"].items()})
    recipe = recipe_for(config, column_roles, labelled=labelled)
    if assets:
        shape = read_encoding(assets).shape
        table_rows = {feature.table_name: feature.rows for feature in shape.features}
        recipe = _limit_identity_tables(recipe, table_rows)

    readable = [files[number] for numbers in survey["files"].values() for number in numbers]
    group_of_file = [key for key, numbers in survey["files"].items() for _ in numbers]
    pieces = _Reader(config, recipe, queue, readable).read()
    group_rows = dict.fromkeys(groups, 0)
    for metadata in pieces.values():
        group_rows[group_of_file[metadata["file"]]] += metadata["rows"]
    _check_rows(pieces, groups, group_rows, recipe)

    rows = sum(group_rows.values())
    if group_rows["data.eval_path"]:
        eval_rows = group_rows["data.eval_path"]
    elif request.get("scoring"):
        eval_rows = rows
    else:
        eval_rows = held_out(rows, config.eval_fraction)
    spans = list(_spans(queue, pieces, train_rows=rows - eval_rows))
    encoding, distinct = Writer(recipe, column_roles, spans, queue, assets).write()

    def write_summary() -> None:
        text = summary.describe(recipe, encoding, distinct, list(pieces.values()), survey)
        queue.writes(queue.output / "summary.txt").write_text(text, encoding="utf-8")

    queue.once("summary", write_summary)
    queue.undigested = ("meta.json", "summary.txt")


def _check_rows(
    pieces: dict[str, Any],
    groups: dict[str, list[Path]],
    group_rows: dict[str, int],
    recipe: Recipe,
) -> None:
    """Raise for the faults that show only once all pieces are read."""
    skipped = sum(metadata["skipped"] for metadata in pieces.values())
    if skipped > sum(group_rows.values()):
        first = next(
            metadata["first_skipped"] for metadata in pieces.values() if metadata["skipped"]
        )
        raise ShardwrightError(f"most rows are malformed, too many to skip. The first is {first}")
    for key, size in group_rows.items():
        if groups[key] and not size:
            raise ShardwrightError(f"{key}: {groups[key][0]} holds no rows")
    if {label for metadata in pieces.values() for label in metadata["negatives"]} == {0, -1}:
        raise ShardwrightError(
            f"'{recipe.label}' holds both 0 and -1: say which labels are positive with "
            "data.label_threshold"
        )


def _survey(
    config: ClickFiles, groups: dict[str, list[Path]], assets: Path | None, labelled: bool
) -> dict[str, Any]:
    """The roles, and the numbers of the files to read. Every header is checked now."""
    column_roles = given_roles(config)
    left_out: dict[str, str] = {}
    inferred = column_roles is None and assets is None and config.name == "table"
    if column_roles is None and assets:
        column_roles = read_encoding(assets).roles_under(config)
    label = label_of(config)
    expected_names = [label] if labelled else []
    if column_roles:
        expected_names.extend(column_roles.columns)
    unlabelled = []
    number = -1  # of the file, counted through all groups
    sources: dict[str, dict[int, tuple[Path, Source]]] = {key: {} for key in groups}
    for key, paths in groups.items():
        for path in paths:
            number += 1
            if config.name == "criteo" and re.search(r"_(labels|sparse\w*)\.np[yz]$", path.name):
                continue  # read with its day's dense file
            source = open_source(path, config, expected_names)
            lacks_label = labelled and label not in map(plain, source.header)
            if source.header and lacks_label and config.name != "table":
                unlabelled.append(str(path))
            elif source.header:
                sources[key][number] = path, source
        if paths and not sources[key]:
            problem = "has no labels" if unlabelled else "holds no rows"
            raise ShardwrightError(f"{key}: {(unlabelled or paths)[-1]} {problem}")
    if column_roles is None:
        train_sources = next(iter(sources.values()))
        column_roles, left_out = roles.infer_roles(list(train_sources.values()), config)
    columns = recipe_for(config, column_roles, labelled=labelled).columns
    for group in sources.values():
        for path, source in group.values():
            find_columns(path, source.header, columns)
    return {
        "roles": asdict(column_roles),
        "files": {key: list(group) for key, group in sources.items()},
        "inferred": inferred,
        "left_out": left_out,
        "unlabelled": unlabelled,
    }


def _limit_identity_tables(recipe: Recipe, table_rows: dict[str, int]) -> Recipe:
    """Ids that are taken as they are must lie in the earlier run's tables."""
    features = []
    for feature in recipe.features:
        table = feature.table
        if table.ids == "identity":
            table = replace(table, max_rows=table_rows.get(table.name))
        features.append(replace(feature, table=table))
    return replace(recipe, features=tuple(features))


def _spans(queue: FileTaskQueue, pieces: dict[str, Any], train_rows: int) -> Iterator[PieceSpan]:
    """The span of each piece that has rows. The first `train_rows` of all are for training."""
    start = bag_start = 0
    for task, metadata in pieces.items():
        rows = metadata["rows"]
        if not rows:
            continue
        yield PieceSpan(
            task=task,
            path=queue.scratch / task,
            start=start,
            rows=rows,
            train_rows=min(rows, max(0, train_rows - start)),
            bag_start=bag_start,
        )
        start += rows
        bag_start += metadata["bag_ids"]


class _Reader:
    """A worker first takes files that no other has, and then helps with the blocks of theirs."""

    def __init__(
        self, config: ClickFiles, recipe: Recipe, queue: FileTaskQueue, files: list[Path]
    ) -> None:
        self._config = config
        self._recipe = recipe
        self._queue = queue
        self._files = files
        self._byte_offsets = [0, *accumulate(path.stat().st_size for path in files)]

    def read(self) -> dict[str, Any]:
        """The metadata of every piece, by task, in the order of the rows."""
        queue = self._queue
        sweeps = {
            f"file_{number}": partial(self._sweep, number) for number in range(len(self._files))
        }
        for task, sweep in sweeps.items():
            queue.attempt(task, sweep)
        for task, sweep in sweeps.items():
            if not queue.done(task):
                sweep()
        pieces = {}
        for task, sweep in sweeps.items():
            for piece in queue.once(task, sweep):
                try:
                    queue.attempt(piece, _abandoned, wait=True)
                except _AbandonedError:
                    sweep(wait=True)
                pieces[piece] = queue.result(piece)
        return pieces

    def _sweep(self, number: int, *, wait: bool = False) -> list[str]:
        """Parse the blocks of a file that no other worker has taken. Returns all blocks' tasks."""
        path = self._files[number]
        tasks = []
        source = open_source(path, self._config, list(self._recipe.columns))
        for index, block in enumerate(self._blocks(path, source)):
            task = f"piece_{number}_{index}"
            tasks.append(task)
            self._queue.attempt(task, partial(self._parse, number, block, task), wait=wait)
            start, stop = self._byte_offsets[number : number + 2]
            bytes_read = start + block.progress * (stop - start)
            self._queue.report("reading", bytes_read / self._byte_offsets[-1])
        return tasks

    def _blocks(self, path: Path, source: Source) -> Iterator[Block]:
        with reading(path):
            yield from source.blocks(find_columns(path, source.header, self._recipe.columns))

    def _parse(self, number: int, block: Block, task: str) -> dict[str, Any]:
        """Save a block's arrays in the task's scratch file, and return the piece's metadata."""
        config = self._config
        recipe = self._recipe
        path = self._files[number]
        with reading(path):
            piece = parsing.parse(
                path,
                block.parse(),
                recipe,
                skip=config.skip_malformed,
                counts=config.name == "criteo",
            )
        save_arrays(piece.arrays, self._queue.writes(self._queue.scratch / task))
        judged = task == "piece_0_0" and config.name == "table"  # warnings need only one piece
        bag_ids = sum(
            int(array.sum()) for name, array in piece.arrays.items() if name.startswith("lengths")
        )
        return vars(replace(piece, arrays={})) | {
            "file": number,
            "bag_ids": bag_ids,
            "warnings": roles.warnings_about(piece, recipe) if judged else [],
        }


class _AbandonedError(Exception):
    """The worker that took a block has died."""


def _abandoned() -> None:
    """Stands in for a block's work, so it runs only if the block was unlocked unfinished."""
    raise _AbandonedError


if __name__ == "__main__":
    serve(encode)
