"""torch.distributed.checkpoint on a sharded model, against the unsharded model in plain PyTorch."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import shardwright as sw
from shardwright.sharding.tables import split_bf16
from shardwright.sharding.weights import stock_checkpoint
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.support.resuming import Net, Setup, build, build_plain, plain_state, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@contextmanager
def small_blocks():
    with patch.object(stock_checkpoint, "BLOCK_VALUES", 100):
        yield


def state_of(model, optimizer, form):
    if form == "own":
        return {"model": model, "optimizer": optimizer}
    optimizers = optimizer.optimizers if form == "list" else optimizer
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flat", cpu_offload=True)
    model_state, optimizer_state = get_state_dict(model, optimizers, options=options)
    return {"model": model_state, "optimizer": optimizer_state}


def load(model, optimizer, form, folder):
    state = state_of(model, optimizer, form)
    dcp.load(state, checkpoint_id=folder)
    if form != "own":
        set_state_dict(
            model,
            optimizer.optimizers if form == "list" else optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def save(rank, size, setup, rule, dense, form, folder):
    model, optimizer = build(setup, rule, dense, seed=0)
    train(model, [optimizer], range(2), rank, size)
    with small_blocks():
        dcp.save(state_of(model, optimizer, form), checkpoint_id=folder)


def check_resumed(rank, size, setup, rule, dense, form, folder):
    model, optimizer = build(setup, rule, dense, seed=1)
    for group in optimizer.param_groups:
        group["lr"] = 9.0  # the saved rates must come back
    for _ in range(2):  # into a new model, and then into one that has trained
        load(model, optimizer, form, folder)
        train(model, [optimizer], range(2, 5), rank, size)
        assert_same_state(sw.full_state_dict(model), plain_state(rule, dense))


RESUMES = [  # the rules, the form of the state, where it is saved, and where loaded
    ("adam", "adamw", "helper", Setup(2, "row_wise"), Setup(3, "table_wise", fsdp=True)),
    ("rowwise_adagrad", "sgd", "flat", Setup(2, "blocks"), Setup(3, "cached")),
    ("sgd", "adagrad", "own", Setup(2, "replicated"), Setup(3, "column_wise")),
    ("lamb", "adamw", "flat", Setup(3, "table_wise", fsdp=True), Setup(2, "replicated")),
    ("rowwise_adagrad", "adamw", "list", Setup(3, "cached"), Setup(2, "blocks")),
    ("adagrad", "sgd", "helper", Setup(3, "column_wise"), Setup(2, "cached", fsdp=True)),
]


@pytest.mark.parametrize("size", [2, slow(3)])
def test_a_run_resumes_under_another_plan_and_world_size(pool, tmp_path, size):
    cases = [case for case in RESUMES if case[3].size == size]
    for number, (*settings, saved, _) in enumerate(cases):
        pool.run(saved.size, save, saved, *settings, tmp_path / str(number))
    for number, (*settings, _, loaded) in enumerate(cases):
        pool.run(loaded.size, check_resumed, loaded, *settings, tmp_path / str(number))


class HeldPlanner(dcp.DefaultSavePlanner):
    """Lets a background save begin only when told to."""

    def __init__(self):
        super().__init__()
        self.go = threading.Event()

    def set_up_planner(self, *args, **kwargs):
        assert self.go.wait(100)
        super().set_up_planner(*args, **kwargs)


def check_async_save(rank, size, setup, by_writer, folder):
    settings = "rowwise_adagrad", "adamw"
    model, optimizer = build(setup, *settings, seed=0)
    train(model, [optimizer], range(2), rank, size)
    planner = HeldPlanner()
    writer = dcp.FileSystemWriter(folder)  # it stages in a way of its own
    place = {"storage_writer": writer} if by_writer else {"checkpoint_id": folder}
    saving = dcp.async_save(state_of(model, optimizer, "helper"), planner=planner, **place)
    train(model, [optimizer], range(2, 5), rank, size)
    assert_same_state(sw.full_state_dict(model), plain_state(*settings))
    planner.go.set()
    saving.result()
    check_resumed(rank, size, setup, *settings, "helper", folder)


@pytest.mark.parametrize("by_writer", [False, slow(True)])
@pytest.mark.parametrize("setup", [Setup(3, "table_wise", fsdp=True), Setup(3, "cached")])
def test_async_save_writes_the_state_at_its_call(pool, tmp_path, setup, by_writer):
    pool.run(setup.size, check_async_save, setup, by_writer, tmp_path)


def check_from_plain(rank, size, folder):
    model, optimizer = build(Setup(size, "blocks"), "adam", seed=1)
    state = state_of(model, optimizer, "helper")
    part = {"model": state["model"], "optimizer": {"state": state["optimizer"]["state"]}}
    dcp.load(part, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, [optimizer], range(2, 4), rank, size)
    dcp.save(state_of(model, optimizer, "helper"), checkpoint_id=folder / "back")


def test_from_a_plain_model_and_back(pool, tmp_path):
    model, optimizers = build_plain("adam", seed=0)
    train(model, optimizers, range(2))
    model_state, optimizer_state = get_state_dict(model, optimizers)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=tmp_path)
    pool.run(3, check_from_plain, tmp_path)
    model, optimizers = build_plain("adam", seed=2)
    model_state, optimizer_state = get_state_dict(model, optimizers)
    part = {"model": model_state, "optimizer": {"state": optimizer_state["state"]}}
    dcp.load(part, checkpoint_id=tmp_path / "back")
    set_state_dict(
        model, optimizers, model_state_dict=model_state, optim_state_dict=optimizer_state
    )
    train(model, optimizers, range(4, 5))
    assert_same_state(model.state_dict(), plain_state("adam"))


def check_full_state(rank, size, setup, rank_0_only):
    model, optimizer = build(setup, "rowwise_adagrad", seed=0)
    train(model, [optimizer], range(2), rank, size)
    options = StateDictOptions(full_state_dict=True, cpu_offload=rank_0_only)
    model_state = get_model_state_dict(model, options=options)
    optimizer_state = get_optimizer_state_dict(model, optimizer, options=options)
    if rank_0_only and rank:
        assert model_state == optimizer_state == {}
    else:
        tensors = [*model_state.values(), optimizer_state["state"]["tags.weight"]["sum"]]
        assert all(type(tensor) is torch.Tensor for tensor in tensors)
        torch.testing.assert_close(model_state, dict(plain_state("rowwise_adagrad", steps=2)))
    model, optimizer = build(Setup(size, "row_wise", setup.fsdp), "rowwise_adagrad", seed=1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=rank_0_only)
    set_model_state_dict(model, model_state, options=options)
    set_optimizer_state_dict(model, optimizer, optimizer_state, options=options)
    train(model, [optimizer], range(2, 5), rank, size)
    assert_same_state(sw.full_state_dict(model), plain_state("rowwise_adagrad"))


@pytest.mark.parametrize("rank_0_only", [False, True])
@pytest.mark.parametrize("setup", [Setup(3, "table_wise"), Setup(3, "blocks", fsdp=True)])
def test_a_full_state_dict_is_gathered_and_handed_out(pool, setup, rank_0_only):
    pool.run(setup.size, check_full_state, setup, rank_0_only)


def check_bf16(rank, size, form, folder):
    """bf16 has no equal in plain PyTorch, so the resumed run must repeat the unbroken one."""

    def built(seed):
        return build(Setup(size, "cached"), "adagrad", seed=seed, dtype=torch.bfloat16)

    def finished(model, optimizer):
        train(model, [optimizer], range(2, 5), rank, size)
        options = StateDictOptions(full_state_dict=True)
        weights, optimizer_state = get_state_dict(model, optimizer, options=options)
        assert all(state["lower_half"].any() for state in optimizer_state["state"].values())
        return weights, optimizer_state["state"]

    model, optimizer = built(seed=0)
    train(model, [optimizer], range(2), rank, size)
    expected = finished(model, optimizer)
    model, optimizer = built(seed=0)
    train(model, [optimizer], range(2), rank, size)
    dcp.async_save(state_of(model, optimizer, form), checkpoint_id=folder).result()
    torch.testing.assert_close(finished(model, optimizer), expected, atol=0, rtol=0)
    model, optimizer = built(seed=1)
    load(model, optimizer, form, folder)
    torch.testing.assert_close(finished(model, optimizer), expected, atol=0, rtol=0)

    plain = Net(seed=3)  # fp32 weights fill both halves
    dcp.save(plain.state_dict(), checkpoint_id=folder / "fp32")
    dcp.load(model.module.state_dict(), checkpoint_id=folder / "fp32")
    weight = model.module.tags.weight
    halves = weight.whole(), optimizer.state[weight]["lower_half"].whole()
    assert torch.equal(split_bf16.join(*halves), plain.tags.weight)


@pytest.mark.parametrize("form", ["helper", slow("flat")])
def test_bf16_weights_keep_their_lower_halves(pool, tmp_path, form):
    pool.run(2, check_bf16, form, tmp_path)


def check_safetensors_writer(rank, size, folder):
    def save_as_safetensors(sharding):
        model, _ = build(Setup(size, sharding), "sgd", seed=0)
        writer = dcp.HuggingFaceStorageWriter(str(folder / sharding), save_distributed=True)
        with small_blocks():
            dcp.save(model.module.tags.state_dict(), storage_writer=writer)

    save_as_safetensors("row_wise")
    plain = Net(seed=1).tags
    reader = dcp.HuggingFaceStorageReader(str(folder / "row_wise"))
    dcp.load(plain.state_dict(), storage_reader=reader)
    assert torch.equal(plain.weight, Net(seed=0).tags.weight)
    with pytest.raises(dcp.CheckpointException, match=r"shards of table 'tags'.*save_checkpoint"):
        save_as_safetensors("blocks")


def test_torchs_safetensors_writer_loses_no_rows(pool, tmp_path):
    pool.run(2, check_safetensors_writer, tmp_path)


def check_dynamic_refused(rank, size, folder):
    def collection(config):
        model = sw.EmbeddingBagCollection([config("users", 50, 4)])
        return sw.shard(model, optimizer=sw.TableOptimizer("sgd", lr=1), sharding="table_wise")

    dcp.save(collection(sw.TableConfig).state_dict(), checkpoint_id=folder)
    model = collection(sw.DynamicTableConfig)
    for refused in (
        lambda: dcp.save(model.state_dict(), checkpoint_id=folder / "other"),
        lambda: dcp.async_save(model.state_dict(), checkpoint_id=folder / "other"),
        lambda: dcp.load(model.state_dict(), checkpoint_id=folder),
        lambda: get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)),
    ):
        kinds = dcp.CheckpointException, sw.ShardwrightError
        with pytest.raises(kinds, match=r"table 'users' is dynamic.*save_checkpoint"):
            refused()


def test_a_dynamic_table_is_refused_on_all_ranks(pool, tmp_path):
    pool.run(2, check_dynamic_refused, tmp_path)


def check_on_a_device(rank, size, folder):
    model, _ = build(Setup(size, "blocks"), "rowwise_adagrad", seed=0, device="pretend")
    # The default stager copies storages, which the pretend device cannot.
    dcp.async_save(model.state_dict(), storage_writer=dcp.FileSystemWriter(folder)).result()
    model, _ = build(Setup(size, "cached"), "rowwise_adagrad", seed=1, device="pretend")
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert_same_state(sw.full_state_dict(model), Net(seed=0).state_dict(), atol=0)


def test_tables_on_an_accelerator_are_saved_and_loaded(device_pool, tmp_path):
    device_pool.run(2, check_on_a_device, tmp_path)
