"""Dynamic tables, and caches over host memory or disk, on the pretend accelerator."""

import errno
import gc
import mmap
import os
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import shardwright as sw
from shardwright.sharding import extension
from shardwright.sharding.lookup.locating import Locator
from shardwright.sharding.storage.disk import RowFile
from shardwright.sharding.storage.host_memory import HostRows
from shardwright.sharding.tables import allocation
from tests.sharding.row_stores import (
    STEPS,
    Case,
    advance,
    build,
    jagged,
    loss_of,
    resume,
    samples_of,
    save_after_three,
    train,
)
from tests.support import pretend
from tests.support.marks import slow
from tests.support.pretend import events
from tests.support.reference import assert_same_state

KEYED = Case(device=pretend.DEVICE, backing="host")
FIXED = replace(KEYED, dynamic=False)
WHOLE = replace(KEYED, sharding="table_wise")


@pytest.mark.parametrize(
    ("size", "case"),
    [
        slow(1, replace(WHOLE, rule="lamb", rows=50, eviction="lfu", cache_rows=30)),
        slow(2, replace(KEYED, rule="adam", admit_after=2)),
        (2, replace(KEYED, rows=50, eviction="lru")),
    ],
)
def test_a_dynamic_table_on_a_device_equals_that_on_the_cpu(device_pool, size, case):
    found = device_pool.run(size, train, case)[-1]
    assert_same_state(found, device_pool.run(size, train, replace(case, device="cpu"))[-1])
    steps = [samples_of(step, case) for step in range(STEPS)]
    seen = {key for samples in steps for sample in samples for key in sample[1] + sample[2]}
    assert 0 < len(found["tables.item.keys"]) < len(seen)


@pytest.mark.parametrize(
    ("size", "case"),
    [
        slow(1, replace(WHOLE, dynamic=False, rule="lamb", dtype=torch.bfloat16, cache_rows=30)),
        slow(1, replace(WHOLE, rule="adagrad", cache_rows=30, backing="disk")),
        (2, replace(FIXED, cache_rows=60)),
    ],
)
def test_a_cached_table_on_a_device_equals_a_resident_one_bit_for_bit(device_pool, size, case):
    expected = device_pool.run(size, train, replace(case, cache_rows=None))[0]
    assert_same_state(device_pool.run(size, train, case)[0], expected, atol=0)


@contextmanager
def recording(kind, name):
    """The arguments of each call of a method."""
    calls, method = [], getattr(kind, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, name, lambda *given: (calls.append(given), method(*given))[1])
        yield calls


def waits_in_locating(rank, size, case, prefetching):
    """The waits for the device of all steps' row stores, and how many write-backs they made."""
    model, optimizer = build(case, size)
    waits = Counter()

    def counting(method):
        def call(*arguments, **options):
            with pretend.counted() as counts:
                result = method(*arguments, **options)
            waits.update(counts.waits)
            return result

        return call

    batches = [jagged(samples_of(n, case)[rank::size], case.device) for n in range(STEPS)]
    with pytest.MonkeyPatch.context() as patch, recording(HostRows, "write") as writes:
        patch.setattr(Locator, "locate", counting(Locator.locate))
        patch.setattr(Locator, "prefetch", counting(Locator.prefetch))
        for step, batch in enumerate(batches, 1):
            loss = loss_of(model(batch))
            if prefetching and step < len(batches):
                model.prefetch(batches[step])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return waits, len(writes)


@pytest.mark.parametrize(
    ("size", "case", "prefetching"),
    [
        slow(1, replace(KEYED, admit_after=2), False),
        (1, replace(WHOLE, rule="lamb", rows=50, eviction="lru", cache_rows=30), False),
        (2, replace(WHOLE, dynamic=False, cache_rows=30), True),
    ],
)
def test_a_dynamic_or_cached_lookup_waits_once_more(device_pool, size, case, prefetching):
    for waits, writes in device_pool.run(size, waits_in_locating, case, prefetching):
        assert waits.total() == STEPS, waits
        assert bool(writes) == bool(case.cache_rows)


def one_key_a_sample(keys):
    return jagged([[[key], [], [key]] for key in keys], pretend.DEVICE)


def step_beside_a_stalled_write_back(rank, size):
    """Both tables write back. If anything waited for a download, the step would never end."""
    model, optimizer = build(replace(FIXED, cache_rows=2), 1)
    loss_of(model(one_key_a_sample([1, 2]))).backward()
    optimizer.step()
    optimizer.zero_grad()
    expected = sw.full_state_dict(model)
    arrived, synchronize = threading.Event(), events.Event.synchronize

    def stalled(event):
        if threading.current_thread() is not threading.main_thread():
            assert arrived.wait(30)
        synchronize(event)

    with pytest.MonkeyPatch.context() as patch, recording(HostRows, "write") as writes:
        patch.setattr(events.Event, "synchronize", stalled)
        model(one_key_a_sample([3, 4]))
        assert not writes
        arrived.set()
        assert_same_state(sw.full_state_dict(model), expected, atol=0)
        assert [rows.tolist() for _, rows, _ in writes] == [[1, 2], [1, 2]]


def test_a_write_back_does_not_hold_up_the_step(device_pool):
    device_pool.run(1, step_beside_a_stalled_write_back)


def reads_of_a_prefetched_lookup(rank, size):
    model, _ = build(replace(FIXED, cache_rows=8), 1)
    batch = one_key_a_sample([2, 5, 3])
    model(one_key_a_sample([1, 2]))
    with recording(HostRows, "read") as reads:
        model.prefetch(batch)
        for shard in (s for name in ("user", "item") for s in shards_of(model, name)):
            shard.matrix("weight")[:1]  # its turn comes after the prefetch's
        assert [rows.tolist() for _, rows, _ in reads].count([3, 5]) == 2
        reads.clear()
        model(batch)
        assert not reads


def shards_of(model, name):
    return model.bag(name).weight.table.local_shards


def test_prefetch_fetches_the_rows_that_the_next_lookup_lacks(device_pool):
    device_pool.run(1, reads_of_a_prefetched_lookup)


def device_peak(rank, size, config):
    """The device's peak over the table's bytes, with the table copied and gathered."""
    torch.manual_seed(0)
    model, rule = sw.EmbeddingBagCollection([config]), sw.TableOptimizer("sgd", lr=1)
    where = {"constraints": {"t": {"cache_rows": 100}}, "disk_per_rank": "1GiB"}
    plan = sw.plan(model, optimizer=rule, world_size=size, **where)
    plan = replace(plan, tables=(replace(plan.tables[0], backing="host"),))
    state = {"tables.t.weight": torch.rand(config.rows // 2, 2 * config.dim).view(-1, config.dim)}
    if isinstance(config, sw.DynamicTableConfig):
        state["tables.t.keys"] = torch.arange(config.rows)
    gc.collect()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    sw.shard(model, optimizer=rule, plan=plan, device=pretend.DEVICE)
    model.load_state_dict(state)
    assert_same_state(sw.full_state_dict(model), state, atol=0)
    return (torch.accelerator.max_memory_allocated() - before) / state["tables.t.weight"].nbytes


@pytest.mark.parametrize("kind", [sw.TableConfig, sw.DynamicTableConfig])
def test_a_table_in_host_memory_is_never_whole_on_the_device(device_pool, kind):
    (share,) = device_pool.run(1, device_peak, kind("t", 2**14, 512))
    assert share < 0.55  # two of its four blocks


RESUMED = {
    "host to the CPU": (2, replace(FIXED, cache_rows=60), 1, {"device": "cpu", "cache_rows": None}),
    "the CPU to host": (1, Case("adam", dynamic=False), 2, {"cache_rows": 60, "backing": "host"}),
    "disk to host": (1, replace(KEYED, cache_rows=30, backing="disk"), 2, {"cache_rows": 60}),
    "keys to a device": (2, Case("adam", admit_after=2), 1, {}),
    "host to host": (1, replace(KEYED, rows=50, eviction="lfu", cache_rows=30), 1, {}),
}
QUICK = "host to the CPU", "keys to a device"


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in RESUMED])
def test_a_checkpoint_moves_between_tiers_and_devices(name, device_pool, tmp_path):
    size, case, later_size, changes = RESUMED[name]
    later = replace(case, **{"device": pretend.DEVICE, "backing": "host", **changes})
    device_pool.run(size, save_after_three, case, tmp_path / "saved")
    found = device_pool.run(later_size, resume, later, tmp_path / "saved")[0]
    if later == case:
        assert_same_state(found, device_pool.run(size, train, case)[0], atol=0)
    else:
        assert_same_state(found, train(0, 1, replace(case, device="cpu", cache_rows=None)))


def addresses_given_to_c(rank, size, folder):
    """Training on a device calls C for initial values and the disk, with host memory alone."""
    on_device = torch.zeros(4, 8, dtype=torch.uint8, device=pretend.DEVICE)
    with pytest.raises(extension.OperandError, match=f"CPU memory, not .* on {pretend.DEVICE}"):
        extension.call(extension.TABLES, "draw_uniform", None, on_device, 8, None)
    with pytest.raises(extension.OperandError, match="CPU memory"):
        extension.struct(on_device)
    file = RowFile(folder, "t", 4, 8)
    for move in (file.read, file.write):
        with pytest.raises(sw.ShardwrightError, match=r"came with torch\.uint8"):
            move(np.arange(4), on_device)

    with recording(extension, "word") as words, recording(extension, "call") as calls:
        case = replace(FIXED, cache_rows=60, backing="disk")
        advance(rank, size, case, *build(case, size), [0])
    assert {name for _, name, *_ in calls} == {"draw_uniform"}
    arguments = [argument for (argument,) in words]
    assert any(isinstance(a, np.ndarray) and a.ndim == 2 for a in arguments)  # records
    assert not any(isinstance(a, torch.Tensor) for a in arguments)


def test_a_device_pointer_never_reaches_c(device_pool, tmp_path):
    device_pool.run(1, addresses_given_to_c, tmp_path)


def shortage(rank, size, what):
    def no_pages(*arguments, **options):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    def no_room(*arguments):
        raise torch.OutOfMemoryError

    case = replace(FIXED, cache_rows=60)
    build(case, size)  # the ranks are connected before memory runs short
    memory = psutil.virtual_memory()._replace(available=15_000)  # enough for one rank's 9,600
    failures = {
        "free memory": (psutil, "virtual_memory", lambda: memory),
        "pages": (mmap, "mmap", no_pages),
        "device": (allocation, "allocate", no_room),
    }
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.ShardwrightError) as error:
        if rank == 1:
            patch.setattr(*failures[what])
        build(case, size)
    return str(error.value)


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("free memory", "need 18.8 KiB on host host0, which has 14.6 KiB free"),
        ("pages", "cannot get 4.69 KiB of host memory for table"),
        ("device", "pretend:0 has no room for the 1.41 KiB of rank 1's tables"),
    ],
)
def test_memory_that_cannot_be_had_raises_on_every_rank(device_pool, what, words):
    first, second = device_pool.run(2, shortage, what)
    assert first == second and words in first


def test_host_rows_behind_cuda_are_pinned_at_their_exact_size(monkeypatch):
    pinned = {}

    def register(address, nbytes, flags):
        if pinned:
            return 2
        pinned[address] = nbytes
        return 0

    runtime = SimpleNamespace(
        cudaHostRegister=register,
        cudaHostUnregister=pinned.pop,
        cudaGetErrorString={2: "out of memory"}.get,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    rows = HostRows("t", 1025, 68, torch.device("cuda:0"))
    assert list(pinned.values()) == [1025 * 68]
    with pytest.raises(sw.ShardwrightError, match=r"table 'u': CUDA cannot pin it \(out of memory"):
        HostRows("u", 1, 68, torch.device("cuda:0"))
    del rows
    assert not pinned
