"""What a step with the Triton kernels asks of a device: its launches, and waits for it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.sharding.test_optimizers import RULES
from tests.support import pretend
from tests.support.pretend import DEVICE
from tests.support.pretend.training import trainer_of

ROUTER_READ = "sharding/lookup/routers/triton/layout.py"


def waits_by_file(counts):
    return sorted(line.partition(":")[0] for line, _ in counts.waits.elements())


def count_second_step(step):
    """The first step also sets things up, such as LAMB's norms."""
    step()
    with pretend.counted() as counts:
        step()
    return counts


def count_a_preset(rank, size):
    small = ["data.max_table_rows=50", "train.batch_size=8", "kernel=triton"]
    trainer = trainer_of(["+experiment=bench_kaggle", *small])
    steps = itertools.count(1)
    counts = count_second_step(lambda: trainer.queue_step(next(steps)))
    return counts.launches_in("sharding/"), waits_by_file(counts)


def test_a_step_of_bench_kaggle_takes_at_most_40_ops_on_tables_and_one_read(device_pool):
    ((launches, waits),) = device_pool.run(1, count_a_preset)
    assert launches <= 40
    assert waits == [ROUTER_READ]


def count_a_scaled_step(rank, size, rule, sharding, tables):
    """Two backward passes, with loss scaling and clipping."""
    names = [f"t{number}" for number in range(tables)]
    configs = [sw.TableConfig(n, 6, 4 * (1 + i % 2), pooling="mean") for i, n in enumerate(names)]
    name, settings = RULES[rule]
    model = sw.shard(
        sw.EmbeddingBagCollection(configs),
        optimizer=sw.TableOptimizer(name, **settings),
        sharding=sharding,
        kernel="triton",
        device=DEVICE,
    )
    optimizer = sw.get_fused_optimizers(model)
    scaler = torch.amp.GradScaler(pretend.NAME)
    ids = torch.arange(36) % 6
    batch = sw.JaggedBatch(names, ids, torch.full((tables * 2,), 18 // tables)).to(DEVICE)

    def step():
        for _ in range(2):
            scaler.scale(model(batch).sum()).backward()
        scaler.unscale_(optimizer)
        sw.clip_grad_norm_(model, 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    counts = count_second_step(step)
    return counts.launches_in("sharding/"), waits_by_file(counts)


@pytest.mark.parametrize(
    ("rule", "sharding"),
    [("lazy lamb", "row_wise"), ("lamb", "replicated"), ("adam", "column_wise")],
)
def test_one_read_a_lookup_and_one_for_the_loss_scale(device_pool, rule, sharding):
    for _, waits in device_pool.run(2, count_a_scaled_step, rule, sharding, 2):
        assert waits == ["elsewhere", ROUTER_READ, ROUTER_READ]


def test_rowwise_adagrad_on_split_rows_takes_one_more_read(device_pool):
    for _, waits in device_pool.run(2, count_a_scaled_step, "rowwise", "column_wise", 2):
        assert waits == ["elsewhere", "sharding/kernels/triton/joint.py", ROUTER_READ, ROUTER_READ]


def test_launches_do_not_grow_with_the_tables(device_pool):
    few, many = (device_pool.run(1, count_a_scaled_step, "lazy lamb", "auto", n) for n in (2, 18))
    assert few == many


def count_plain_modules(rank, size):
    """An embedding with padding and a tied output layer, and bags with padding and offsets."""
    words = nn.Embedding(9, 4, padding_idx=0)
    tags = nn.EmbeddingBag(7, 4, padding_idx=1, include_last_offset=True)
    rule = sw.TableOptimizer("adam", lr=0.1, lazy=False)
    model = nn.ModuleList([words, tags])
    sw.shard(model, optimizer=rule, sharding="row_wise", kernel="triton", device=DEVICE)
    optimizer = sw.get_fused_optimizers(model)
    ids = torch.tensor([0, 1, 5, 6], device=DEVICE)
    offsets = torch.tensor([0, 1, 3], device=DEVICE)

    def step():
        (F.linear(words(ids), words.weight).sum() + tags(ids, offsets).sum()).backward()
        sw.clip_grad_norm_(model, 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return waits_by_file(count_second_step(step))


def test_padding_offsets_and_a_tied_layer_take_no_read(device_pool):
    assert device_pool.run(2, count_plain_modules) == [[ROUTER_READ] * 2] * 2
