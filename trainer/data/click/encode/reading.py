"""The first stage of preparation: workers share the blocks of the files, and save pieces."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from shardwright.conf.data_schema import ClickFiles
from shardwright.trainer.data.click.encode import parsing, suspects
from shardwright.trainer.data.click.encode.survey import open_file
from shardwright.trainer.data.click.recipe import Recipe
from shardwright.trainer.data.formats.source import Block, Source, find_columns, reading
from shardwright.trainer.data.prepare.arrays import save_arrays
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue


class Reader:
    """A worker first takes files that no other has, and then helps with the blocks of theirs."""

    def __init__(
        self, config: ClickFiles, files: list[Path], recipes: list[Recipe], queue: FileTaskQueue
    ) -> None:
        """`recipes` has one for each file."""
        self._config = config
        self._recipes = recipes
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
        recipe = self._recipes[number]
        tasks = []
        source = open_file(path, self._config, list(recipe.columns), recipe.rules)
        for index, block in enumerate(self._blocks(path, source, recipe)):
            task = f"piece_{number}_{index}"
            tasks.append(task)
            self._queue.attempt(task, partial(self._parse, number, block, task), wait=wait)
            start, stop = self._byte_offsets[number : number + 2]
            bytes_read = start + block.progress * (stop - start)
            self._queue.report("reading", bytes_read / self._byte_offsets[-1])
        return tasks

    def _blocks(self, path: Path, source: Source, recipe: Recipe) -> Iterator[Block]:
        with reading(path):
            yield from source.blocks(find_columns(path, source, recipe.columns))

    def _parse(self, number: int, block: Block, task: str) -> dict[str, Any]:
        """Save a block's arrays in the task's scratch file, and return the piece's metadata."""
        config = self._config
        recipe = self._recipes[number]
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
            warnings += suspects.structure_warnings(columns, recipe, config)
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
