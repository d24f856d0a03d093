"""Writes the prepared form of click data: see prepared.py for its files."""

import functools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.planner.errors import ShardwrightError
from shardwright.trainer.data import values
from shardwright.trainer.data.clicks import ClickShape, IdFeature, held_out
from shardwright.trainer.data.files import serve
from shardwright.trainer.data.hashing import permute
from shardwright.trainer.data.prepared import FORMAT_VERSION, Recipe, read_shape
from shardwright.trainer.data.reading import read_columns


def encode(request: dict[str, Any], files: list[Path], folder: Path) -> None:
    """Parse the files into a scratch file, then encode that a column at a time."""
    recipe = Recipe(**request["recipe"])
    train, held = files[: request["train_files"]], files[request["train_files"] :]
    scratch = folder / "parsed.arrow"
    train_rows, eval_rows = _parse_into(scratch, recipe, train, held)
    assets = Path(request["assets"]) if "assets" in request else None
    if not held:
        eval_rows = (
            train_rows if request.get("scoring") else held_out(train_rows, recipe.eval_fraction)
        )
        train_rows -= eval_rows
    with pa.memory_map(str(scratch)) as source:
        table = pa.ipc.open_stream(source).read_all()
        labels = table[recipe.label].to_numpy() if recipe.label else np.zeros(len(table), np.uint8)
        np.save(folder / "labels.npy", labels)
        scaling = _save_numeric(table.select(recipe.numeric), len(labels), train_rows, folder)
        names = recipe.categorical + recipe.multi_valued
        if assets:
            earlier, scaling = read_shape(assets)
            found = [name.replace(".", "_") for name in names], len(recipe.numeric)
            if found != ([feature.name for feature in earlier.features], len(scaling["mean"])):
                raise ShardwrightError("the data keys name other columns than the earlier run's")
        features = tuple(
            _save_ids(table[name], name, index, train_rows, recipe.min_count, folder, assets)
            for index, name in enumerate(names)
        )
    scratch.unlink()
    shape = ClickShape(
        features,
        len(recipe.numeric) + len(scaling["flagged"]),
        train_rows,
        eval_rows,
        float(labels[: train_rows or None].mean()),
        sum(file.stat().st_size for file in folder.glob("*.npy")),
    )
    meta = {"format_version": FORMAT_VERSION, "shape": asdict(shape), **scaling}
    (folder / "meta.json").write_text(json.dumps(meta))


def _parse_into(scratch: Path, recipe: Recipe, train: list[Path], held: list[Path]) -> list[int]:
    schema = pa.schema(
        [(recipe.label, pa.uint8())] * bool(recipe.label)
        + [(name, pa.float32()) for name in recipe.numeric]
        + [(name, pa.large_string()) for name in recipe.categorical]
        + [(name, pa.large_list(pa.large_string())) for name in recipe.multi_valued]
    )
    counts = []
    with pa.ipc.new_stream(str(scratch), schema) as writer:
        for key, files in (("data.path", train), ("data.eval_path", held)):
            counts.append(0)
            for columns in (batch for file in files for batch in _parse(file, recipe)):
                writer.write_batch(pa.record_batch(columns, schema=schema))
                counts[-1] += len(columns[0])
            if files and not counts[-1]:
                raise ShardwrightError(f"{key}: {files[0]} holds no rows")
    return counts


def _parse(file: Path, recipe: Recipe) -> Iterator[list[pa.Array]]:
    seen = 0
    for raw, decimal_comma in read_columns(file, recipe.columns, positional=recipe.positional):
        columns = dict(zip(recipe.columns, raw, strict=True))
        for name, column in columns.items():
            if not values.is_list(column):
                columns[name] = values.as_text(column)
            elif name not in recipe.multi_valued:
                raise ShardwrightError(
                    f"{file}: '{name}' holds lists: name it in data.multi_valued"
                )
        # Spreadsheets save rows that are nothing but separators.
        filled = functools.reduce(
            pc.or_,
            (c.is_valid() if values.is_list(c) else pc.not_equal(c, "") for c in columns.values()),
        )
        parsed = []
        for name, column in columns.items():
            try:
                parsed.append(_convert(name, column.filter(filled), recipe, decimal_comma))
            except values.BadValueError as error:
                row = seen + pc.indices_nonzero(filled)[error.index].as_py() + 1
                raise ShardwrightError(f"{file}, data row {row:,}: '{name}' {error}") from None
        seen += len(filled)
        yield parsed


def _convert(name: str, column: pa.Array, recipe: Recipe, decimal_comma: bool) -> pa.Array:
    if name == recipe.label:
        return values.as_labels(column)
    if name in recipe.numeric:
        return values.as_numbers(column, decimal_comma=decimal_comma, counts=recipe.positional)
    if name in recipe.multi_valued:
        return values.as_id_lists(column, recipe.value_separator)
    return column


def _save_numeric(table: pa.Table, rows: int, train_rows: int, folder: Path) -> dict[str, Any]:
    shape = (rows, table.num_columns)
    matrix = np.lib.format.open_memmap(folder / "numeric.npy", "w+", np.float32, shape)
    scaling: dict[str, Any] = {"mean": [], "deviation": [], "flagged": []}
    for index, column in enumerate(table.columns):
        matrix[:, index] = column.to_numpy()
        known = matrix[:train_rows, index].astype(np.float64)
        known = known[~np.isnan(known)]
        scaling["mean"].append(known.mean() if len(known) else 0.0)
        scaling["deviation"].append(known.std() if len(known) and np.ptp(known) else 1.0)
        if len(known) < train_rows:
            scaling["flagged"].append(index)
    matrix.flush()
    return scaling


def _save_ids(
    column: pa.ChunkedArray,
    name: str,
    index: int,
    train_rows: int,
    min_count: int,
    folder: Path,
    assets: Path | None,
) -> IdFeature:
    ids, train_ids = column.combine_chunks(), train_rows
    if values.is_list(ids):
        offsets = ids.offsets.to_numpy()
        np.save(folder / f"offsets_{index}.npy", offsets)
        ids, train_ids = ids.flatten(), int(offsets[train_rows])
    file = f"vocabulary_{index}.arrow"
    if assets:
        with pa.ipc.open_file(assets / file) as reader:
            words = reader.read_all()["id"].combine_chunks()
    else:
        counted = ids[:train_ids].value_counts()
        words = counted.field("values").filter(pc.greater_equal(counted.field("counts"), min_count))
        # Frequent ids appear first. Shuffled, they spread over the stripes of a row-wise table.
        words = words.take(permute(np.arange(len(words)), len(words), 0))
    np.save(folder / f"ids_{index}.npy", pc.index_in(ids, words).fill_null(-1).to_numpy() + 1)
    vocabulary = pa.table({"id": words})
    with pa.ipc.new_file(str(folder / file), vocabulary.schema) as writer:
        writer.write_table(vocabulary)
    # A dot would read as a step in a module's path.
    return IdFeature(
        name.replace(".", "_"),
        len(words) + 1,
        train_ids / train_rows if train_rows else len(ids) / len(column),
    )


if __name__ == "__main__":
    serve(encode)
