"""The dry run's account of the Triton path, against runs on the pretend device."""

import pytest

from tests.trainer.on_device import estimate_over_peak

# Rows are wide and ids are few, since the interpreter's time goes with the ids.
JOB = ["data.table_rows=[100,40]", "data.rows=500", "train.batch_size=64", "kernel=triton"]
JOB += ["model.dim=1024", "model.bottom=[8]", "model.top=[8]"]
HELD_PASSES = ["train.batch_size=96", "train.accumulation_steps=3", "optim.tables.name=lamb"]


@pytest.mark.parametrize(
    ("size", "overrides"),
    [(1, HELD_PASSES), (2, ["+planner.constraints.cat_1.sharding=replicated"])],
    ids=["accumulation", "two ranks"],
)
def test_the_tensors_are_as_estimated(device_pool, size, overrides):
    ratios = device_pool.run(size, estimate_over_peak, [*JOB, *overrides])
    assert ratios == pytest.approx([1] * size, abs=0.05)
