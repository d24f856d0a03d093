"""Dynamic tables and tables in host memory under the Triton kernels, on the pretend device."""

from dataclasses import replace

import pytest

import shardwright as sw
from tests.sharding.row_stores import build, jagged, loss_of, samples_of
from tests.sharding.test_device_storage import WHOLE
from tests.support import pretend
from tests.support.reference import assert_same_state

STEPS = 3


def train_and_count(rank, size, case):
    """The state, and the waits for the device in the last step, which prefetches."""
    model, optimizer = build(case, size)
    batches = [jagged(samples_of(n, case)[rank::size], case.device) for n in range(STEPS + 1)]
    for step in range(STEPS):
        with pretend.counted() as counts:
            loss = loss_of(model(batches[step]))
            model.prefetch(batches[step + 1])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    waits = sum(count for (line, _), count in counts.waits.items() if line != "elsewhere")
    return sw.full_state_dict(model), waits


@pytest.mark.parametrize(
    ("size", "case"),
    [
        (1, replace(WHOLE, rule="lamb", rows=36, eviction="lru", cache_rows=30)),
        (2, replace(WHOLE, dynamic=False, cache_rows=30)),
    ],
)
def test_a_step_over_host_memory_waits_twice_and_changes_no_bit(device_pool, size, case):
    def train(**changes):
        return device_pool.run(size, train_and_count, replace(case, **changes))[0]

    state, waits = train(kernel="triton")
    assert waits == 2
    assert_same_state(state, train(kernel="triton", cache_rows=None)[0], atol=0)
    assert_same_state(state, train(device="cpu", cache_rows=None)[0])
