"""`shard(device=)` on the pretend accelerator: what goes where, and with which values."""

import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.sharding import transfer
from shardwright.sharding.tables import init
from tests.support import pretend, reference

RULE = sw.TableOptimizer("sgd", lr=0.1)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [sw.TableConfig("wide", 3000, 50), sw.TableConfig("narrow", 7, 3)]
        self.bags = sw.EmbeddingBagCollection(tables)
        self.words = nn.Embedding(5000, 30, padding_idx=2)
        self.first, self.second = nn.Linear(30, 30), nn.Linear(30, 30)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(30)

    def forward(self, ids):
        return self.norm(self.second(self.first(self.words(ids))))


def sharded(built_on, device, sharding):
    torch.manual_seed(3)
    with torch.device(built_on):
        model = Mixed()
    return sw.shard(model, optimizer=RULE, sharding=sharding, device=device)


def same_as_on_the_cpu(rank, size, built_on, sharding):
    on_cpu = sharded(built_on, "cpu", sharding)
    model = sharded(built_on, pretend.NAME, sharding)
    assert {str(tensor.device) for tensor in model.state_dict().values()} == {pretend.DEVICE}
    assert model.second.weight is model.first.weight
    reference.assert_same_state(sw.full_state_dict(model), sw.full_state_dict(on_cpu), atol=0)
    ids = torch.tensor([1, 2, 4999, rank])
    torch.testing.assert_close(model(ids.to(pretend.DEVICE)).cpu(), on_cpu(ids))


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
@pytest.mark.parametrize(("size", "sharding"), [(1, "auto"), (2, "row_wise"), (2, "column_wise")])
def test_a_model_on_a_device_starts_from_the_bits_of_the_cpu(device_pool, built_on, size, sharding):
    device_pool.run(size, same_as_on_the_cpu, built_on, sharding)


def drawn_on_threads(rank, size):
    distribution, dim, rows = init.Distribution("normal", 0.5, 2), 100, (700, 65_000)
    height = 2**16 // dim
    streams = [np.random.Generator(np.random.SFC64([7, block])) for block in range(100)]
    expected = np.concatenate([s.standard_normal((height, dim), np.float32) for s in streams])
    expected = torch.from_numpy(expected * 2 + 0.5)[slice(*rows)]

    threads, buffers, most_buffers = set(), [], 0
    together = threading.Barrier(3, timeout=60)
    staging, draw_into = transfer.staging, init._draw_into

    def watched_staging(*arguments):
        buffer = staging(*arguments)
        buffers.append(weakref.ref(buffer.untyped_storage()))
        return buffer

    def watched_draw(*arguments):
        if threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            together.wait()
        draw_into(*arguments)

    chunks = []
    with pytest.MonkeyPatch.context() as patch, pretend.counted() as counts:
        patch.setattr(init, "own_cores", lambda: 3)
        patch.setattr(init, "_draw_into", watched_draw)
        patch.setattr(transfer, "staging", watched_staging)
        for _, chunk in init.draw_rows(distribution, 7, rows, dim, torch.device(pretend.DEVICE)):
            chunks.append(chunk)
            most_buffers = max(most_buffers, sum(ref() is not None for ref in buffers))
    assert torch.equal(torch.cat(chunks).cpu(), expected)
    assert len(threads) == 3 and threading.current_thread() not in threads
    assert len(chunks) == 13 and 3 <= most_buffers <= 6
    # The host waits only for the upload before last, which bounds the pinned memory.
    assert [(what, n) for (_, what), n in counts.waits.items()] == [("event", 11)]


def test_initial_values_are_drawn_on_threads_in_bounded_memory(device_pool):
    device_pool.run(1, drawn_on_threads)


def placed_by_hand(rank, size):
    model = Mixed()
    model.first.bias.data = model.first.bias.data.to(pretend.DEVICE)
    sw.shard(model, optimizer=RULE, device="cpu")
    assert model.words.weight.is_cpu and not model.first.bias.is_cpu

    model = nn.Sequential(nn.Linear(2, 2).to(pretend.DEVICE), nn.Embedding(4, 2), nn.Linear(2, 2))
    model.append(nn.Linear(2, 2, device="meta"))
    sw.shard(model, optimizer=RULE)
    assert [layer.weight.device.type for layer in model] == [
        *[pretend.NAME] * 2,
        "cpu",
        pretend.NAME,
    ]


def test_dense_parameters_that_were_placed_by_hand_stay(device_pool):
    device_pool.run(1, placed_by_hand)


def peak_on_the_device(rank, size, built_on):
    model = nn.Embedding(2**17, 128, device=built_on)
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    sw.shard(model, optimizer=RULE, sharding="row_wise", device=pretend.DEVICE)
    return (torch.accelerator.max_memory_allocated() - before) / model.weight.nbytes


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_no_rank_puts_a_whole_table_on_its_device(device_pool, built_on):
    for share in device_pool.run(2, peak_on_the_device, built_on):
        assert 0.4 < share < 0.8


def refusal(rank, size, device):
    model = Mixed()
    with pytest.raises(sw.ShardwrightError) as caught:
        sw.shard(model, optimizer=RULE, device=device if rank else pretend.DEVICE)
    assert type(model.words) is nn.Embedding and model.first.weight.is_cpu
    return str(caught.value)


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("gpu", "must be like 'cpu', 'cuda' or 'cuda:1', not 'gpu'"),
        (torch.float32, "not torch.float32"),
        ("meta", "device=meta cannot hold tables"),
        ("cuda", "torch finds the CPU and pretend here"),
        ("pretend:8", "shows pretend:0 to pretend:7"),
        ("cpu", "rank 0 gave pretend, and rank 1 did not"),
    ],
)
def test_a_bad_device_on_one_rank_raises_on_all(device_pool, device, words):
    first, second = device_pool.run(2, refusal, device)
    assert first == second and words in first


@pytest.mark.parametrize(("device", "words"), [("gpu", "not 'gpu'"), ("cpu", "Duplicate GPU")])
def test_the_backends_error_does_not_hide_a_bad_device(device, words):
    duplicate = torch.distributed.DistBackendError("Duplicate GPU detected")
    failing = mock.patch("shardwright.sharding.api.device.Communicator", side_effect=duplicate)
    with failing, pytest.raises((sw.ShardwrightError, type(duplicate)), match=words):
        sw.shard(Mixed(), optimizer=RULE, device=device)
