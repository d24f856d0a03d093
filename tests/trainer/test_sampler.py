"""The order of rows, and synthetic ones."""

import hashlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.sampler import (
    BLOCK_ROWS,
    STREAM_ORDER,
    STREAMS,
    WINDOW_BLOCKS,
    WINDOW_ORDER,
    Sampler,
    part,
    shuffled_by_blocks,
)
from tests.support.marks import slow

WINDOW_ROWS = BLOCK_ROWS * WINDOW_BLOCKS
LARGE = st.integers(WINDOW_ROWS + 1, 2 * WINDOW_ROWS)


def epoch_of(sampler, epoch=0, rank=0, size=1):
    steps = sampler.steps_per_epoch
    return [sampler.batch(epoch * steps + step, rank, size)[1] for step in range(steps)]


@given(st.integers(1, 3000), st.integers(1, 700), st.integers(0, 9))
def test_an_epoch_visits_each_row_once(rows, batch_size, seed):
    order = Sampler(rows, batch_size, seed, shuffle=True)
    steps = order.steps_per_epoch
    first, second = (
        np.concatenate([order.batch(epoch * steps + step)[1] for step in range(steps)]).tolist()
        for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(rows))
    assert rows < 20 or sorted(first) != first != second


@pytest.mark.parametrize("by_blocks", [False, True])
def test_a_long_epoch_visits_each_row_once_in_an_order_set_by_the_seed(by_blocks):
    """There are more rows than are shuffled at a time."""

    def first_epoch(seed):
        order = Sampler(140_001, 3000, seed, shuffle=True, by_blocks=by_blocks)
        return np.concatenate([order.batch(step)[1] for step in range(order.steps_per_epoch)])

    np.testing.assert_array_equal(np.sort(first_epoch(0)), np.arange(140_001))
    assert (first_epoch(0) != first_epoch(1)).mean() > 0.99


def test_synthetic_rows_are_skewed_and_do_not_depend_on_the_batch():
    config = load_config(["data.table_rows=[100000,5]", "data.ids_per_sample=[1,3]"]).data
    data = SyntheticClicks(config, seed=0)
    whole, alone = data.take(np.arange(5000)), data.take(np.array([17]))
    assert alone.ids.tolist() == [whole.ids[17], *whole.ids[5000 + 51 : 5000 + 54]]
    assert alone.labels[0] == whole.labels[17] and (alone.numeric[0] == whole.numeric[17]).all()
    assert np.bincount(whole.ids[:5000]).max() > 200
    assert set(whole.ids[5000:]) == set(range(5))


@pytest.mark.parametrize("rows", [400_123, 3 * BLOCK_ROWS * WINDOW_BLOCKS])
def test_rows_on_disk_are_shuffled_a_few_blocks_at_a_time(rows):
    first, second = (shuffled_by_blocks(np.arange(rows), rows, 0, epoch) for epoch in (0, 1))
    assert (np.sort(first) == np.arange(rows)).all() and (first != second).mean() > 0.99
    assert len(set(first[: BLOCK_ROWS * WINDOW_BLOCKS] // BLOCK_ROWS)) == WINDOW_BLOCKS
    assert np.histogram(first[:2048], 8, (0, rows))[0].min() > 100  # a batch is from all over
    assert (shuffled_by_blocks(np.arange(131000, 132000), rows, 0, 0) == first[131000:132000]).all()


@settings(max_examples=12)
@given(LARGE, st.integers(20, 600) | st.integers(600, 300_000), st.integers(0, 9))
@example(WINDOW_ROWS + 1, WINDOW_ROWS, 0)
@example(WINDOW_ROWS + BLOCK_ROWS, STREAMS, 0)
def test_streams_give_each_row_once_an_epoch(rows, batch_size, seed):
    sampler = Sampler(rows, batch_size, seed, shuffle=True, by_blocks=True)
    batches = epoch_of(sampler)
    assert list(map(len, batches)) == list(map(sampler.samples, range(len(batches))))
    first, second = np.concatenate(batches), np.concatenate(epoch_of(sampler, 1))
    np.testing.assert_array_equal(np.sort(first), np.arange(rows))
    np.testing.assert_array_equal(np.sort(second), np.arange(rows))
    assert (first != second).mean() > 0.99


@settings(max_examples=60)
@given(
    rows=st.integers(1, 3000) | LARGE | st.integers(2**32, 2**33),
    batch_size=st.integers(1, 600) | st.integers(600, 70_000),
    size=st.sampled_from([2, 3, 5, 7, STREAMS + 44]),
    kind=st.sampled_from(["streams", "streams", "windows", "permuted", "unshuffled"]),
    data=st.data(),
)
def test_a_ranks_rows_are_its_part_of_the_global_batch(rows, batch_size, size, kind, data):
    order = WINDOW_ORDER if kind == "windows" else STREAM_ORDER
    sampler = Sampler(rows, batch_size, 0, kind != "unshuffled", kind != "permuted", order)
    last = sampler.steps_per_epoch - 1
    step = data.draw(st.just(last) | st.integers(0, 3 * last))
    rank = data.draw(st.integers(0, size - 1))
    epoch, whole = sampler.batch(step)
    assert len(set(whole.tolist())) == sampler.samples(step) and whole.max() < rows
    np.testing.assert_equal(sampler.batch(step, rank, size), (epoch, part(whole, rank, size)))


@pytest.mark.parametrize(
    ("size", "batch_size", "most"),
    [(3, 2048, 1.05), (5, 1000, 1.1), (7, 333, 1.2), (4, 4, 1.01), (4, 50, 1.2), (512, 4096, 2)],
)
def test_a_rank_draws_from_little_more_than_its_share_of_the_streams(size, batch_size, most):
    """These steps lie within the first block of each stream."""
    sampler = Sampler(8 * WINDOW_ROWS, batch_size, 0, shuffle=True, by_blocks=True)
    for rank in (0, size // 2, size - 1):
        steps = range(8192 // batch_size)
        rows = np.concatenate([sampler.batch(step, rank, size)[1] for step in steps])
        assert len(np.unique(rows // BLOCK_ROWS)) <= most * STREAMS / size


@pytest.mark.parametrize("rows", [1000, WINDOW_ROWS])
def test_a_small_file_is_fully_shuffled(rows):
    on_disk, anywhere = (Sampler(rows, 700, 3, True, by_blocks) for by_blocks in (True, False))
    np.testing.assert_equal(epoch_of(on_disk), epoch_of(anywhere))


def test_an_unshuffled_file_keeps_its_order():
    sampler = Sampler(WINDOW_ROWS + 77, 3000, 0, shuffle=False, by_blocks=True)
    np.testing.assert_array_equal(np.concatenate(epoch_of(sampler, 1)), np.arange(sampler.rows))


@pytest.mark.parametrize(
    ("order", "digest"), [(WINDOW_ORDER, "ed3207754ccef627"), (STREAM_ORDER, "93b5fa0fdee4ac7f")]
)
def test_the_orders_that_runs_have_stored_do_not_change(order, digest):
    sampler = Sampler(300_123, 1000, 7, shuffle=True, by_blocks=True, order=order)
    rows = np.concatenate(epoch_of(sampler, 0) + epoch_of(sampler, 1))
    assert hashlib.sha256(rows.tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize("batch_size", [slow(64), 2048])
def test_batches_of_a_file_sorted_by_label_are_as_mixed_as_by_windows(batch_size):
    """A batch keeps its blocks for long, so it takes many epochs to measure the spread."""
    rows = 2 * WINDOW_ROWS + 50_000

    def spread(order):
        sampler = Sampler(rows, batch_size, 0, True, True, order)
        batches = [batch for epoch in range(12) for batch in epoch_of(sampler, epoch)[:-1]]
        label_means = (np.stack(batches) < rows // 2).mean(1)
        return np.sqrt(np.mean((label_means - 0.5) ** 2))

    assert spread(STREAM_ORDER) < 1.05 * spread(WINDOW_ORDER)
    assert spread(STREAM_ORDER) < 1.1 * 0.5 / np.sqrt(min(batch_size, STREAMS))


def test_neighbouring_rows_of_a_block_come_far_apart():
    sampler = Sampler(2 * WINDOW_ROWS, 2048, 0, shuffle=True, by_blocks=True)
    step_of_row = np.concatenate(epoch_of(sampler)).argsort().reshape(-1, BLOCK_ROWS) // 2048
    steps_a_block = WINDOW_ROWS // 2048
    assert abs(np.diff(step_of_row)).mean() == pytest.approx(steps_a_block / 3, rel=0.1)
    # Nor do two blocks give their rows in the same order.
    assert len(np.unique(step_of_row % steps_a_block, axis=0)) > 0.95 * len(step_of_row)
