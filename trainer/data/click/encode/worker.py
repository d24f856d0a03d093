"""Prepares click data in three stages: read files into pieces, learn from them, write records.

click/prepared.py describes the result. Each stage is tasks that workers share: see task_queue.py.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.click.encode import labels, ordering, unknown
from shardwright.trainer.data.click.encode.fitting import PieceSpan
from shardwright.trainer.data.click.encode.reading import Reader
from shardwright.trainer.data.click.encode.survey import recipe_of_files, survey_files
from shardwright.trainer.data.click.encode.vocabulary import tally_file
from shardwright.trainer.data.click.encode.writing import Writer
from shardwright.trainer.data.click.prepared import config_of, read_encoding
from shardwright.trainer.data.click.recipe import Recipe, Roles
from shardwright.trainer.data.click.resolving import recipe_for
from shardwright.trainer.data.click.rows import held_out
from shardwright.trainer.data.click.rules import RULES
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.prepare.task_queue import FileTaskQueue, serve


def encode(request: dict[str, Any], files: list[Path], queue: FileTaskQueue) -> None:
    """Do this worker's share of a request that `prepared.order_for` made."""
    config = config_of(request)
    rules = RULES[request.get("rules", 1)]
    assets = Path(request["assets"]) if "assets" in request else None
    growing = request.get("growing", False)
    labelled = request.get("labelled", True)
    train_key = "input" if request.get("scoring") else "data.path"
    groups = {  # the files, by the config key that names them
        train_key: files[: request["train_files"]],
        "data.eval_path": files[request["train_files"] :],
    }
    survey = queue.once(
        "roles", partial(survey_files, config, groups, assets, rules, labelled=labelled)
    )
    column_roles = TypeAdapter(Roles).validate_python(survey["roles"])
    recipe = recipe_for(config, column_roles, rules, labelled=labelled)
    recipe = recipe_of_files(recipe, train_key, grouped=survey["grouped"])
    if assets and not growing:
        shape = read_encoding(assets).shape
        table_rows = {feature.table_name: feature.rows for feature in shape.features}
        recipe = _limit_identity_tables(recipe, table_rows)

    readable = [files[number] for numbers in survey["files"].values() for number in numbers]
    group_of_file = [key for key, numbers in survey["files"].items() for _ in numbers]
    recipes = [recipe_of_files(recipe, key, grouped=survey["grouped"]) for key in group_of_file]
    pieces = Reader(config, readable, recipes, queue).read()
    group_rows = dict.fromkeys(groups, 0)
    for metadata in pieces.values():
        group_rows[group_of_file[metadata["file"]]] += metadata["rows"]
    _check_rows(pieces, groups, group_rows, recipe)
    label_warnings = labels.check(pieces.values(), recipe, new_run=assets is None)

    rows = sum(group_rows.values())
    if group_rows["data.eval_path"]:
        eval_rows = group_rows["data.eval_path"]
    elif request.get("scoring"):
        eval_rows = rows
    else:
        eval_rows = held_out(rows, config.eval_fraction)
    spans = list(_spans(queue, pieces, train_rows=rows - eval_rows))
    reuse = None
    if assets:
        reuse = Reuse(assets, growing=growing, held_keys=request.get("held_keys", {}))
    written = Writer(recipe, spans, queue, reuse).write()

    def write_summary() -> None:
        shares_file = queue.writes(queue.output / unknown.SHARES_FILE)
        found = written.unknown
        if request.get("held_out"):  # the training rows are read only to see that they are the same
            found = found._replace(training={})
        line, warnings = unknown.report(found, shares_file, assets, growing=growing)
        text = summary.describe(
            recipe,
            written.encoding,
            written.distinct,
            list(pieces.values()),
            survey,
            label_means=written.label_means,
            unknown_ids=line,
            growth=written.growth,
            warnings=label_warnings + warnings,
        )
        queue.writes(queue.output / "summary.txt").write_text(text, encoding="utf-8")

    queue.once("summary", write_summary)
    tallies = map(tally_file, range(len(recipe.tables)))
    queue.undigested = (
        "meta.json",
        "summary.txt",
        unknown.SEEN_FILE,
        unknown.SHARES_FILE,
        *tallies,
    )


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
    kinds = {piece["time_kind"] for piece in pieces.values() if piece["rows"]}
    if {"dates", "numbers"} <= kinds:
        raise ShardwrightError(
            f"data.time: '{recipe.time}' holds dates in some rows and numbers in others, which "
            "have no common order. Write all in one form."
        )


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
    """The span of each piece that has rows. The first or earliest `train_rows` are for training."""
    pieces = {task: metadata for task, metadata in pieces.items() if metadata["rows"]}
    timed = [task for task, metadata in pieces.items() if metadata["time_kind"]]

    def split_by_time() -> dict[str, int]:
        counts = ordering.earliest([queue.scratch / task for task in timed], np.array([train_rows]))
        return dict(zip(timed, counts[:, 0].tolist(), strict=True))

    earliest = queue.once("split", split_by_time) if timed else {}
    start = bag_start = 0
    for task, metadata in pieces.items():
        rows = metadata["rows"]
        yield PieceSpan(
            task=task,
            path=queue.scratch / task,
            start=start,
            rows=rows,
            train_rows=earliest.get(task, min(rows, max(0, train_rows - start))),
            bag_start=bag_start,
            timed=task in earliest,
        )
        start += rows
        bag_start += metadata["bag_ids"]


if __name__ == "__main__":
    serve(encode)
