"""Damaged forms of sound files. Each is read, or refused with our error, and nothing else."""

import contextlib
import functools
import gzip
import io
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
import yaml
from torch import nn

import shardwright as sw
from shardwright.planner.io.workload import read_workload
from tests.fuzz.tensors import EDGES
from tests.support.preparing import all_rows, prepare
from tests.support.reference import assert_same_state

SGD = sw.TableOptimizer("sgd", lr=0.1)
MARKS = (
    *(bytes([byte]) for byte in b"\0\t\n\r \"',;:|\\[]{}-.\xff\xc3"),
    b"\xef\xbb\xbf",
    b"\\ud800",
)
NUMBERS = (*map(str, EDGES), "0", "1e999", "nan", "0.5", "9" * 40, "null", "[]", "{}", '""', "")
ROWS = [
    {"label": n % 2, "user": f"ü{n % 7}", "item": n % 5, "tags": f"a|b{n % 3}", "price": n / 8}
    for n in range(40)
]


def damaged(rng, content):
    """`content` after a few edits: of bytes, of stretches, and of whole numbers."""
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        start = rng.randint(0, len(content))
        stop = start + rng.choice((0, 1, 1, 4, 60))
        numbers = list(re.finditer(rb"\d+", bytes(content)))
        edit = rng.choice(("bytes", "mark", "mark", "number", "number", "drop", "repeat", "cut"))
        if edit == "bytes":
            content[start:stop] = rng.randbytes(stop - start)
        elif edit == "mark":
            content[start:stop] = rng.choice(MARKS)
        elif edit == "number" and numbers:
            content[slice(*rng.choice(numbers).span())] = rng.choice(NUMBERS).encode()
        elif edit == "repeat":
            content[start:stop] *= rng.choice((2, 300))
        elif edit == "cut":
            del content[start:]
        else:
            del content[start:stop]
    return bytes(content)


def _delimited(rows, separator):
    lines = [rows[0], *(row.values() for row in rows)]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


@functools.cache
def _data_files():
    """The content of each kind of file, and its `data=`."""
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), parquet)
    with_lists = [row | {"tags": row["tags"].split("|")} for row in ROWS]
    quoted = [row | {"tags": f'"{row["tags"]}"'} for row in with_lists]
    criteo = [[n % 2, *range(n, n + 13), *[f"{n % 3:08x}"] * 26] for n in range(20)]
    return [
        (_delimited(ROWS, ",").encode(), "table"),
        (_delimited(quoted, ",").encode(), "table"),
        (_delimited(ROWS, ";").replace("\n", "\r\n").encode("cp1252"), "table"),
        (_delimited(ROWS, "\t").encode("utf-16"), "table"),
        (_delimited(ROWS, "::").encode(), "table"),
        (gzip.compress(_delimited(ROWS, ",").encode(), mtime=0), "table"),
        ("\n".join(map(json.dumps, with_lists)).encode(), "table"),
        (parquet.getvalue(), "table"),
        ("\n".join("\t".join(map(str, row)) for row in criteo).encode(), "criteo"),
    ]


def _assert_prepared_or_refused(folder, content, name, **keys):
    with contextlib.suppress(sw.ShardwrightError):
        rows = all_rows(prepare(folder, content, name, **keys))
        assert np.isfinite(rows.numeric).all() and (rows.ids >= 0).all()


def data_file(rng, folder):
    content, name = rng.choice(_data_files())
    keys = {"label": "label"} if name == "table" else {}
    _assert_prepared_or_refused(folder, damaged(rng, content), name, **keys)


def criteo_arrays(rng, folder):
    np.save(folder / "day_0_dense.npy", np.ones((20, 13), np.float32))
    np.save(folder / "day_0_labels.npy", np.arange(20).reshape(20, 1) % 2)
    if rng.random() < 0.5:
        np.save(folder / "day_0_sparse.npy", np.ones((20, 26), np.int32))
    else:
        columns = {str(column): np.ones((20, 2), np.int32) for column in range(26)}
        np.savez(folder / "day_0_sparse_multi_hot.npz", **columns)
    victim = rng.choice(sorted(folder.iterdir()))
    content = victim.read_bytes()
    header_bytes = rng.choice((128, len(content)))
    victim.write_bytes(damaged(rng, content[:header_bytes]) + content[header_bytes:])
    _assert_prepared_or_refused(folder, folder / "day_0_dense.npy", "criteo")


def workload(rng, folder):
    tables = [
        {"name": f"t{n}", "rows": 10**n, "dim": 16, "pooling": 1.5, "ranks": "0 1"} for n in (1, 6)
    ]
    text = rng.choice((_delimited(tables, ","), json.dumps({"tables": tables}), yaml.dump(tables)))
    (folder / "tables").write_bytes(damaged(rng, text.encode()))
    with contextlib.suppress(sw.ShardwrightError):
        specs = read_workload(str(folder / "tables")).tables
        assert all(spec.rows > 0 and spec.dim > 0 for spec in specs)


def _model():
    return nn.ModuleDict({"words": nn.EmbeddingBag(9, 4), "head": nn.Linear(4, 1)})


@functools.cache
def _plan_text(sharding):
    return sw.plan(
        _model(), optimizer=SGD, world_size=1, memory_per_rank="8GiB", sharding=sharding
    ).to_json()


def plan(rng, folder):
    """A plan that is accepted gives the unsharded result."""
    head, mark, tables = _plan_text(rng.choice(("row_wise", "replicated"))).partition('"tables"')
    placements, newline, rest = tables.partition("\n ]")
    if rng.random() < 0.7:
        text = head + mark + damaged(rng, placements.encode()).decode("latin-1") + newline + rest
    else:
        text = damaged(rng, (head + mark + tables).encode()).decode("latin-1")
    plain = _model()
    state = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
    with contextlib.suppress(sw.ShardwrightError):
        model = sw.shard(plain, optimizer=SGD, plan=sw.Plan.from_json(text), disk_dir=folder)
        vectors = model["words"](torch.arange(9).view(9, 1))
        torch.testing.assert_close(vectors, state["words.weight"])


def checkpoint(rng, folder):
    """A checkpoint that is accepted gives the weights that were saved."""
    saved, loaded = (sw.shard(_model(), optimizer=SGD) for _ in range(2))
    sw.save_checkpoint(folder / "saved", {"model": saved})
    victim = rng.choice(sorted(path for path in (folder / "saved").iterdir() if path.is_file()))
    victim.write_bytes(damaged(rng, victim.read_bytes()))
    with contextlib.suppress(sw.ShardwrightError):
        sw.load_checkpoint(folder / "saved", {"model": loaded})
        assert_same_state(sw.full_state_dict(loaded), sw.full_state_dict(saved), atol=0)
