"""Prepares click data in three stages: read files into pieces, learn from them, write records.

click/prepared.py describes the result. Each stage is tasks that workers share: see task_queue.py.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from shardwright.conf.schema import ClickFiles
from shardwright.errors import ShardwrightError, listing
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.click.encode import parsing, suspects, unknown
from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.encode.survey import open_file, survey_files
from shardwright.trainer.data.click.encode.writing import Writer
from shardwright.trainer.data.click.prepared import config_of, read_encoding
from shardwright.trainer.data.click.recipe import Recipe, Roles, recipe_for
from shardwright.trainer.data.click.rows import held_out
from shardwright.trainer.data.click.rules import RULES
from shardwright.trainer.data.formats.source import Block, Source, find_columns, reading
from shardwright.trainer.data.prepare.arrays import save_arrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue, serve


def encode(request: dict[str, Any], files: list[Path], queue: FileTaskQueue) -> None:
    """Do this worker's share of a request that `prepared.order_for` made."""
    config = config_of(request)
    rules = RULES[request.get("rules", 1)]
    assets = Path(request["assets"]) if "assets" in request else None
    labelled = request.get("labelled", True)
    train_key = "input" if request.get("scoring") else "data.path"
    groups = {  # the files, by the config key that names them
        train_key: files[: request["train_files"]],
        "data.eval_path": files[request["train_files"] :],
    }
    survey = queue.once(
        "roles", partial(survey_files, config, groups, assets, rules, labelled=labelled)
    )
    column_roles = Roles(**{role: tuple(names) for role, names in survey["roles"].items()})
    recipe = recipe_for(config, column_roles, rules, labelled=labelled)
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
    label_warnings = _check_positives(pieces, recipe, new_run=assets is None)

    rows = sum(group_rows.values())
    if group_rows["data.eval_path"]:
        eval_rows = group_rows["data.eval_path"]
    elif request.get("scoring"):
        eval_rows = rows
    else:
        eval_rows = held_out(rows, config.eval_fraction)
    spans = list(_spans(queue, pieces, train_rows=rows - eval_rows))
    written = Writer(recipe, column_roles, spans, queue, assets).write()

    def write_summary() -> None:
        shares_file = queue.writes(queue.output / unknown.SHARES_FILE)
        found = written.unknown
        if request.get("held_out"):  # the training rows are read only to see that they are the same
            found = found._replace(training={})
        line, warnings = unknown.report(found, shares_file, assets)
        text = summary.describe(
            recipe,
            written.encoding,
            written.distinct,
            list(pieces.values()),
            survey,
            unknown_ids=line,
            warnings=label_warnings + warnings,
        )
        queue.writes(queue.output / "summary.txt").write_text(text, encoding="utf-8")

    queue.once("summary", write_summary)
    queue.undigested = ("meta.json", "summary.txt", unknown.SEEN_FILE, unknown.SHARES_FILE)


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


def _check_positives(pieces: dict[str, Any], recipe: Recipe, *, new_run: bool) -> list[str]:
    """Raise if no row has a label of data.label_positive. Returns warnings of near misses."""
    if not (recipe.label and recipe.positives):
        return []
    positives = parsing.positive_labels(recipe).to_pylist()
    labels = list(dict.fromkeys(label for piece in pieces.values() for label in piece["labels"]))
    if new_run and not set(labels) & set(positives):
        raise ShardwrightError(
            f"data.label_positive: no row has the label {' or '.join(map(repr, positives))}. "
            f"'{recipe.label}' holds {listing(map(repr, labels))}."
        )
    alike = {positive.casefold().rstrip("."): positive for positive in positives}
    return [
        f"the label {label!r} counts as 0, and {positive!r} as 1: see data.label_positive"
        for label in labels
        if label not in positives and (positive := alike.get(label.casefold().rstrip(".")))
    ]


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
        source = open_file(path, self._config, list(self._recipe.columns), self._recipe.rules)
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
            yield from source.blocks(find_columns(path, source, self._recipe.columns))

    def _parse(self, number: int, block: Block, task: str) -> dict[str, Any]:
        """Save a block's arrays in the task's scratch file, and return the piece's metadata."""
        config = self._config
        recipe = self._recipe
        path = self._files[number]
        with reading(path):
            batch = block.parse()
            piece = parsing.parse(
                path,
                batch,
                recipe,
                skip=config.skip_malformed,
                counts=config.name == "criteo",
            )
        save_arrays(piece.arrays, self._queue.writes(self._queue.scratch / task))
        warnings = []
        if task == "piece_0_0" and config.name == "table":  # one piece is enough to judge by
            columns = dict(zip(recipe.columns, batch.columns, strict=True))
            warnings += suspects.structure_warnings(columns, recipe)
            warnings += suspects.feature_warnings(piece, recipe)
        bag_ids = sum(
            int(array.sum()) for name, array in piece.arrays.items() if name.startswith("lengths")
        )
        return vars(replace(piece, arrays={})) | {
            "file": number,
            "bag_ids": bag_ids,
            "warnings": warnings,
            "unlisted": batch.unlisted,
        }


class _AbandonedError(Exception):
    """The worker that took a block has died."""


def _abandoned() -> None:
    """Stands in for a block's work, so it runs only if the block was unlocked unfinished."""
    raise _AbandonedError


if __name__ == "__main__":
    serve(encode)
