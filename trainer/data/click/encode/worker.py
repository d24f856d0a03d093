"""Prepares click data in three stages: read files into pieces, learn from them, write records.

prepared.py describes the result. Each stage is tasks that workers share: see workshop.py.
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
from shardwright.trainer.data.click.encode.fitting import Part
from shardwright.trainer.data.click.encode.writing import Writer
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.click.recipe import Recipe, Roles, given_roles, label_of, recipe_for
from shardwright.trainer.data.click.rows import held_out
from shardwright.trainer.data.formats.detect import open_source
from shardwright.trainer.data.formats.source import Block, Source, find_columns, plain, reading
from shardwright.trainer.data.prepare.arrays import save_arrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue, serve


def encode(request: dict[str, Any], files: list[Path], queue: FileTaskQueue) -> None:
    config: ClickFiles = TypeAdapter(AnyClickFiles).validate_python(request["config"])
    assets = Path(request["assets"]) if "assets" in request else None
    labelled = request.get("labelled", True)
    groups = {
        "input" if request.get("scoring") else "data.path": files[: request["train_files"]],
        "data.eval_path": files[request["train_files"] :],
    }
    found = queue.once("roles", partial(_survey, config, groups, assets, labelled))
    chosen = Roles(**{role: tuple(names) for role, names in found["roles"].items()})
    recipe = recipe_for(config, chosen, labelled=labelled)
    if assets:
        shape = read_encoding(assets).shape
        recipe = _within(recipe, {feature.table_name: feature.rows for feature in shape.features})
    readable = {
        key: [files[number] for number in numbers] for key, numbers in found["files"].items()
    }
    reader = _Reader(config, recipe, queue, [path for own in readable.values() for path in own])
    pieces = reader.read()
    sizes = dict.fromkeys(groups, 0)
    group_of_file = [key for key, paths in readable.items() for _ in paths]
    for facts in pieces.values():
        sizes[group_of_file[facts["file"]]] += facts["rows"]
    skipped = sum(facts["skipped"] for facts in pieces.values())
    if skipped > sum(sizes.values()):
        first = next(facts["first_skipped"] for facts in pieces.values() if facts["skipped"])
        raise ShardwrightError(f"most rows are malformed, too many to skip. The first is {first}")
    for key, size in sizes.items():
        if groups[key] and not size:
            raise ShardwrightError(f"{key}: {groups[key][0]} holds no rows")
    if {label for facts in pieces.values() for label in facts["negatives"]} == {0, -1}:
        raise ShardwrightError(
            f"'{recipe.label}' holds both 0 and -1: say which labels are positive with "
            "data.label_threshold"
        )
    rows = sum(sizes.values())
    eval_rows = sizes["data.eval_path"] or (
        rows if request.get("scoring") else held_out(rows, config.eval_fraction)
    )
    parts = list(_parts(queue, pieces, rows - eval_rows))
    encoding, distinct = Writer(recipe, chosen, parts, queue, assets).write()

    def describe() -> None:
        text = summary.describe(recipe, encoding, distinct, list(pieces.values()), found)
        (queue.output / "summary.txt").write_text(text, encoding="utf-8")

    queue.once("summary", describe)
    queue.undigested = "meta.json", "summary.txt"


def _survey(
    config: ClickFiles, groups: dict[str, list[Path]], assets: Path | None, labelled: bool
) -> dict[str, Any]:
    """The roles, and the numbers of the files to read. Every header is checked now."""
    chosen, left_out = given_roles(config), dict[str, str]()
    inferred = chosen is None and assets is None and config.name == "table"
    if chosen is None and assets:
        chosen = read_encoding(assets).roles_under(config)
    label, passed_over, number = label_of(config), [], -1
    sources: dict[str, dict[int, tuple[Path, Source]]] = {key: {} for key in groups}
    for key, paths in groups.items():
        for path in paths:
            number += 1
            if config.name == "criteo" and re.search(r"_(labels|sparse\w*)\.np[yz]$", path.name):
                continue  # read with its day's dense file
            source = open_source(
                path, config, [*[label] * labelled, *(chosen.columns if chosen else ())]
            )
            lacks_label = labelled and label not in map(plain, source.header)
            if source.header and lacks_label and config.name != "table":
                passed_over.append(str(path))
            elif source.header:
                sources[key][number] = path, source
        if paths and not sources[key]:
            problem = "has no labels" if passed_over else "holds no rows"
            raise ShardwrightError(f"{key}: {(passed_over or paths)[-1]} {problem}")
    if chosen is None:
        chosen, left_out = roles.infer_roles(list(next(iter(sources.values())).values()), config)
    columns = recipe_for(config, chosen, labelled=labelled).columns
    for path, source in (each for own in sources.values() for each in own.values()):
        find_columns(path, source.header, columns)
    notes = {"inferred": inferred, "left_out": left_out, "unlabelled": passed_over}
    return {"roles": asdict(chosen), "files": {k: list(own) for k, own in sources.items()}, **notes}


def _within(recipe: Recipe, rows: dict[str, int]) -> Recipe:
    """Ids that are taken as they are must lie in the earlier run's tables."""
    features = tuple(
        replace(f, table=replace(f.table, max_rows=rows.get(f.table.name)))
        if f.table.ids == "identity"
        else f
        for f in recipe.features
    )
    return replace(recipe, features=features)


def _parts(queue: FileTaskQueue, pieces: dict[str, Any], train_rows: int) -> Iterator[Part]:
    start = bag_start = 0
    for task, facts in pieces.items():
        if rows := facts["rows"]:
            own = min(rows, max(0, train_rows - start))
            yield Part(task, queue.scratch / task, start, rows, own, bag_start)
            start, bag_start = start + rows, bag_start + facts["bag_ids"]


class _Reader:
    """A worker first takes files that no other has, and then helps with the blocks of theirs."""

    def __init__(
        self, config: ClickFiles, recipe: Recipe, queue: FileTaskQueue, files: list[Path]
    ) -> None:
        self._config, self._recipe, self._queue, self._files = config, recipe, queue, files
        self._edges = [0, *accumulate(path.stat().st_size for path in files)]

    def read(self) -> dict[str, Any]:
        """The facts of every piece, by task, in the order of the rows."""
        queue, numbers = self._queue, range(len(self._files))
        sweeps = {f"file_{number}": partial(self._sweep, number) for number in numbers}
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
        path, tasks = self._files[number], []
        source = open_source(path, self._config, list(self._recipe.columns))
        for index, block in enumerate(self._blocks(path, source)):
            tasks.append(f"piece_{number}_{index}")
            parse = partial(self._parse, number, block, tasks[-1])
            self._queue.attempt(tasks[-1], parse, wait=wait)
            start, stop = self._edges[number : number + 2]
            share = (start + block.share * (stop - start)) / self._edges[-1]
            self._queue.report("reading", share)
        return tasks

    def _blocks(self, path: Path, source: Source) -> Iterator[Block]:
        with reading(path):
            yield from source.blocks(find_columns(path, source.header, self._recipe.columns))

    def _parse(self, number: int, block: Block, task: str) -> dict[str, Any]:
        config, recipe, path = self._config, self._recipe, self._files[number]
        with reading(path):
            piece = parsing.parse(
                path,
                block.parse(),
                recipe,
                skip=config.skip_malformed,
                counts=config.name == "criteo",
            )
        save_arrays(piece.arrays, self._queue.scratch / task)
        judged = task == "piece_0_0" and config.name == "table"
        return vars(replace(piece, arrays={})) | {
            "file": number,
            "bag_ids": sum(
                int(a.sum()) for n, a in piece.arrays.items() if n.startswith("lengths")
            ),
            "warnings": roles.warnings_about(piece, recipe) if judged else [],
        }


class _AbandonedError(Exception):
    """The worker that took a block has died."""


def _abandoned() -> None:
    raise _AbandonedError


if __name__ == "__main__":
    serve(encode)
