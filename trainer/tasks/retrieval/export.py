"""A retrieval model as its items' vectors, and a script that makes queries without Shardwright."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from shardwright.conf.model_schema import RetrievalModel
from shardwright.sharding.api.plan import find_tables
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.data.interactions.files import read_ids
from shardwright.trainer.data.interactions.log import InteractionLog
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.exporting import ExportRequest
from shardwright.trainer.tasks.retrieval import networks, standalone
from shardwright.trainer.tasks.retrieval.batches import feature_batch
from shardwright.trainer.tasks.retrieval.model import SasRec, TwoTower, build_model
from shardwright.trainer.tasks.retrieval.standalone import FORMAT_VERSION
from shardwright.trainer.tasks.retrieval.tables import ITEM, USER, reads_user_ids
from shardwright.trainer.tasks.script import joined_script
from shardwright.trainer.tasks.table_file import write_table

_ROWS_AT_ONCE = 2**16
_POPULAR_ITEMS = 100


@torch.no_grad()
def export(request: ExportRequest) -> None:
    request.refuse_small_exports()
    config, checkpoint, folder = request.config, request.checkpoint, request.folder
    assert isinstance(config.model, RetrievalModel)
    log = InteractionLog(checkpoint / "assets")
    scratch = folder / "tables"
    scratch.mkdir()
    model = build_model(config.model, log.meta, "meta").eval()
    _load_weights(model, checkpoint, scratch)
    item_inputs = _write_vectors(model, log, folder, with_ids=reads_user_ids(config.model))
    shutil.rmtree(scratch)
    _write_seen(log, folder)
    for name, side in ((USER, log.meta.users), (ITEM, log.meta.items)):
        _write_ids(log.folder / f"{name}_ids.arrow", side.count, folder / f"{name}_ids.json")
    (folder / "query.safetensors").write_bytes(save(model.query.state_dict()))
    (folder / "query.py").write_text(
        joined_script([networks.__name__, standalone.__name__], str(standalone.__doc__))
    )
    description = {
        "format_version": FORMAT_VERSION,
        "model": asdict(config.model),
        "item_inputs": item_inputs,
        "popular_items": read_ids(log.folder / "item_ids.arrow", log.most_popular(_POPULAR_ITEMS)),
    }
    (folder / "model.json").write_text(json.dumps(description, indent=1) + "\n")


def _load_weights(model: nn.Module, checkpoint: Path, scratch: Path) -> None:
    """The tables are mapped from files in `scratch`, since they may not fit in memory."""
    manifest = read_manifest(checkpoint)
    _, tables = find_tables(model, exclude=(), world_size=1)
    table_keys = {f"{table.paths[0]}.weight" for table in tables}
    state = {}
    for number, (key, value) in enumerate(model.state_dict().items()):
        if key in table_keys:
            path = scratch / str(number)
            write_table(checkpoint, manifest["tensors"], f"model/{key}", path)
            start = path.stat().st_size - 4 * value.numel()
            state[key] = torch.from_numpy(np.memmap(path, "<f4", "r+", start, tuple(value.shape)))
        else:
            state[key] = read_tensor(checkpoint, manifest, f"model/{key}").float()
    model.load_state_dict(state, assign=True)


def _write_vectors(
    model: TwoTower | SasRec, log: InteractionLog, folder: Path, *, with_ids: bool
) -> str:
    """The items' vectors, and what a user and an item of a history bring to a query.

    Returns the name of the array that has the last of these.
    """
    table = model.item_table
    dim = table.shape[1]

    def users(numbers: Integers) -> Tensor:
        if isinstance(model, TwoTower) and with_ids:
            rows = model.ids.bag(USER).weight[numbers]
        else:
            rows = torch.zeros(len(numbers), dim)
        vectors: Tensor = model.user_features(rows, feature_batch(USER, log.users, numbers))
        return vectors

    def plain_items(numbers: Integers) -> Tensor:
        return table[numbers]

    def described_items(numbers: Integers) -> Tensor:
        vectors: Tensor = model.item_features(
            table[numbers], feature_batch(ITEM, log.items, numbers)
        )
        return vectors

    items = log.meta.items
    arrays: dict[str, Callable[[Integers], Tensor]] = {"item_vectors": plain_items}
    if isinstance(model, TwoTower):
        arrays["item_vectors"] = lambda numbers: model.item_tower(described_items(numbers))
        arrays["item_inputs"] = plain_items
    elif items.features or items.numeric:
        arrays["item_inputs"] = described_items
    for name, vectors in arrays.items():
        _write_matrix(folder / f"{name}.npy", items.count, dim, vectors)
    _write_matrix(folder / "user_inputs.npy", log.meta.users.count, dim, users)
    return "item_inputs" if "item_inputs" in arrays else "item_vectors"


def _write_matrix(path: Path, rows: int, dim: int, vectors: Callable[[Integers], Tensor]) -> None:
    with path.open("wb") as file:
        _write_header(file, "<f4", (rows, dim))
        for numbers in _blocks(rows):
            file.write(vectors(numbers).numpy().tobytes())


def _write_seen(log: InteractionLog, folder: Path) -> None:
    """Each user's items in data.path, as `recommend` leaves them out."""
    count = log.meta.users.count
    lengths = [log.items_before(users, log.seen_parts).lengths for users in _blocks(count)]
    edges = np.concatenate([[0], *lengths]).cumsum()
    np.save(folder / "seen_edges.npy", edges)
    with (folder / "seen_items.npy").open("wb") as file:
        _write_header(file, "<i4", (int(edges[-1]),))
        for users in _blocks(count):
            file.write(log.items_before(users, log.seen_parts).values.astype("<i4").tobytes())


def _write_header(file: BinaryIO, dtype: str, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _write_ids(source: Path, count: int, path: Path) -> None:
    with path.open("w") as file:
        for numbers in _blocks(count):
            file.write("," if numbers[0] else "[")
            file.write(json.dumps(read_ids(source, numbers))[1:-1])
        file.write("]\n")


def _blocks(count: int) -> Iterator[Integers]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count))
