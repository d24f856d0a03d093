"""The files of our own checkpoints: who else can read them, and how much of them a rank reads."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import shardwright as sw
from shardwright.errors import DamagedCheckpointError
from shardwright.planner.plan import ShardPlan, even_ranges
from shardwright.sharding.checkpoint import chunk_files, local_parts
from shardwright.sharding.checkpoint.flatten import flatten_state
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.storage.key_index import entries_of
from shardwright.sharding.weights.dtensors import is_dtensor
from shardwright.sharding.weights.tensor import ShardedTensor
from tests.support.reference import assert_same_state
from tests.support.resuming import Setup, build, train

# Reads each folder whole, with torch alone and with no way to unpickle.
READER = """
import pickle, sys
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
for folder in sys.argv[1:]:
    reader = dcp.HuggingFaceStorageReader(folder)
    stored = reader.read_metadata().state_dict_metadata
    state = {key: torch.ones(t.size, dtype=t.properties.dtype) for key, t in stored.items()}
    dcp.load(state, storage_reader=reader)
    save_file(state, folder + ".whole")
assert "shardwright" not in sys.modules
"""


def whole(tensor):
    if isinstance(tensor, ShardedTensor):
        return tensor.whole()
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def save_trained(rank, size, setup, dtype, folder):
    model, optimizer = build(setup, "rowwise_adagrad", seed=0, dtype=dtype)
    train(model, [optimizer], range(2), rank, size)
    odd = [torch.tensor([True, False, True]), torch.empty(0, 3), torch.tensor(2.5).double()]
    with patch.object(local_parts, "BLOCK_VALUES", 30):
        sw.save_checkpoint(folder, {"model": model, "optimizer": optimizer, "odd": odd})
    tensors = {}
    module = getattr(model, "module", model)
    state = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "odd": odd}
    flatten_state(state, tensors)
    return {key: whole(tensor) for key, tensor in tensors.items()}


def dynamic_table(size, stripes, rows=40_000, dim=16):
    """Its stripes are dealt out to the ranks backwards, so the stored order is not the ranks'."""
    config = sw.DynamicTableConfig("users", rows, dim, admit_after=2, eviction="lfu")
    model = sw.EmbeddingBagCollection([config])
    rule = sw.TableOptimizer("rowwise_adagrad", lr=0.1)
    plan = sw.plan(model, optimizer=rule, world_size=size, sharding="row_wise")
    shards = [
        ShardPlan(-number % size, stripe, (0, dim))
        for number, stripe in enumerate(even_ranges(rows, stripes))
    ]
    plan = replace(plan, tables=(replace(plan.tables[0], shards=tuple(shards)),))
    sw.shard(model, optimizer=rule, plan=plan)
    return {"model": model, "optimizer": sw.get_fused_optimizers(model)}


def contents(state):
    """By admitted key: its age, sightings, weights and state. By waiting key: the first two."""
    (parameter,) = table_parameters(state["model"]).values()
    table = parameter.table
    admitted, waiting = [], []
    for shard in table.local_shards:
        index = shard.key_index.index(table.clock, waiting=True)
        waiting += entries_of(index, table.clock, index.used()).tolist()
        slots = shard.key_index.rows.used()
        entries = entries_of(shard.key_index.rows, table.clock, slots)
        values = [shard.matrix(name)[slots].numpy().view(np.int32) for name in ("weight", "sum")]
        admitted += np.concatenate([entries, *values], 1).tolist()
    return admitted, waiting


def save_dynamic(rank, size, stripes, keys, folder):
    """Three steps draw from so many keys, and leave some admitted and some waiting."""
    state = dynamic_table(size, stripes)
    for step in range(3 if keys else 0):
        generator = torch.Generator().manual_seed(step)
        ids = (torch.randint(keys, (keys,), generator=generator) * 10**14 - 10**18)[rank::size]
        batch = sw.JaggedBatch(["users"], ids.contiguous(), torch.ones_like(ids))
        state["model"](batch).sin().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    sw.save_checkpoint(folder, state)
    return contents(state)


def load_dynamic(rank, size, stripes, rows, folder):
    """Also returns the bytes that this process has asked the system for, beside the manifest."""

    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().removeprefix("rchar:"))

    state = dynamic_table(size, stripes, rows)
    sw.load_checkpoint(folder, state)  # whatever it imports is read now
    state = dynamic_table(size, stripes, rows)
    before = bytes_read()
    sw.load_checkpoint(folder, state)
    return contents(state), bytes_read() - before - (folder / "checkpoint.json").stat().st_size


def joined(contents_by_rank):
    return [sorted(row for each in contents_by_rank for row in each[kind]) for kind in (0, 1)]


@pytest.mark.slow
def test_torch_alone_reads_every_tensor_whole(pool, tmp_path):
    cases = {
        "blocks": (Setup(2, "blocks", fsdp=True), torch.float32),
        "cached": (Setup(2, "cached"), torch.bfloat16),
        "replicated": (Setup(2, "replicated"), torch.float32),
    }
    expected = {
        name: pool.run(2, save_trained, *case, tmp_path / name)[0] for name, case in cases.items()
    }
    admitted, _ = joined(pool.run(2, save_dynamic, 5, 2000, tmp_path / "dynamic"))
    pool.run(2, save_dynamic, 2, 0, tmp_path / "empty")
    assert (tmp_path / "blocks/rank_0_2.safetensors").exists()
    folders = [tmp_path / name for name in (*cases, "dynamic", "empty")]
    subprocess.run([sys.executable, "-I", "-c", READER, *folders], check=True, timeout=200)

    found = {folder.name: load_file(f"{folder}.whole") for folder in folders}
    for folder in folders:
        shapes = {key: each["shape"] for key, each in read_manifest(folder)["tensors"].items()}
        assert {key: list(each.shape) for key, each in found[folder.name].items()} == shapes
    for name, tensors in expected.items():
        assert_same_state({key: found[name][key] for key in tensors}, tensors, atol=0)
    names = ["model/tables.users.weight", "optimizer/state/tables.users.weight/sum"]
    values = [found["dynamic"][name].view(torch.int32) for name in names]
    assert (
        sorted(torch.cat([found["dynamic"][f"/keys/{names[0]}"], *values], 1).tolist()) == admitted
    )


def test_a_rank_reads_only_its_part_of_a_dynamic_table(pool, tmp_path):
    folder = tmp_path / "saved"
    saved = joined(pool.run(2, save_dynamic, 3, 20_000, folder))
    assert len(saved[0]) > 10_000 and len(saved[1]) > 1000
    row_bytes = 16 * 4 + 4 + 3 * 24  # its entry is read for the index, the weights and the state
    for size, stripes in ((2, 1), (3, 3), (3, 6)):
        results = pool.run(size, load_dynamic, stripes, 40_000, folder)
        assert joined([found for found, _ in results]) == saved
        for (admitted, waiting), count in results:
            needed = len(admitted) * row_bytes + len(waiting) * 24
            assert needed <= count < 1.2 * needed + 40_000
    larger = pool.run(3, load_dynamic, 3, 50_000, folder)  # each key then hashes to another place
    assert joined([found for found, _ in larger]) == saved


DTYPES = [torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64, torch.uint16]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=3), st.sampled_from(DTYPES))))
def test_tensors_of_any_shape_and_dtype_come_back(tmp_path_factory, kinds):
    folder = tmp_path_factory.mktemp("tensors") / "saved"
    tensors = [torch.randint(9, shape).to(dtype) for shape, dtype in kinds]
    with patch.object(local_parts, "BLOCK_VALUES", 7):
        sw.save_checkpoint(folder, {"all": tensors})
    found = sw.load_checkpoint(folder, {"all": None})["all"]
    in_file = load_file(folder / "rank_0.safetensors")
    for number, tensor in enumerate(tensors):
        assert (found[number].dtype, found[number].shape) == (tensor.dtype, tensor.shape)
        assert found[number].tolist() == tensor.tolist()
        if tensor.numel():
            assert chunk_files.raw_bytes(in_file[f"all/{number}"]) == chunk_files.raw_bytes(tensor)


@pytest.mark.parametrize(
    "harm",
    [
        lambda content: content.replace(b'"F32"', b'"I32"'),
        lambda content: content + b"\0",
        lambda content: content[:-1],
    ],
)
def test_damage_that_only_another_reader_would_meet_is_found(tmp_path, harm):
    sw.save_checkpoint(tmp_path / "saved", {"values": torch.ones(3)})
    path = tmp_path / "saved/rank_0.safetensors"
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(DamagedCheckpointError, match=r"rank_0\.safetensors"):
        sw.load_checkpoint(tmp_path / "saved", {"values": None})
