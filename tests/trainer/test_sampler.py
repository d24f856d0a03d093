"""The order of rows, and synthetic ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.sampler import BLOCK_ROWS, WINDOW_BLOCKS, Sampler, shuffled_by_blocks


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
