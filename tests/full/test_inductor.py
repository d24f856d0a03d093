"""torch.compile with inductor, which builds C++ and so takes seconds a graph."""

import json

import pytest
from torch._dynamo.utils import counters

from tests.support.commands import shardwright, summary
from tests.support.compiling import Leaves, assert_compiled_once, train_compiled
from tests.support.reference import flat_scores
from tests.trainer.training import LONGER, SMALL, interrupted_copy, losses_of_longer, run


def test_gives_the_unsharded_weights_and_compiles_once(pool):
    for counts in pool.run(2, train_compiled, Leaves, "inside", "inductor", True):
        assert_compiled_once(counts, Leaves, "inside")


def run_counted(rank, size, overrides):
    counters.clear()
    run(rank, size, overrides)
    return counters["stats"]["unique_graphs"]


def test_a_compiled_run_resumes_an_eager_one_and_is_evaluated_and_exported(pool, tmp_path):
    eager, compiled = tmp_path / "eager", tmp_path / "compiled"
    # Four batches of 38 rows make an epoch, so the compiler sees one shape.
    common = [*SMALL, *LONGER, "model=dcnv2", "model.cross_layers=1", "train.batch_size=38"]
    assert pool.run(1, run_counted, [*common, f"run_dir={eager}"]) == [0]
    folder = interrupted_copy(eager, compiled)
    (graphs,) = pool.run(1, run_counted, [*common, "train.compile=true", folder])
    assert graphs > 1  # one is the check of the compiler
    assert losses_of_longer(compiled) == pytest.approx(losses_of_longer(eager), abs=1e-5)

    scores = json.loads(shardwright("evaluate", folder, "output=json").stdout)
    assert scores == summary(compiled)["eval"]
    assert flat_scores(scores) == pytest.approx(flat_scores(summary(eager)["eval"]), abs=2e-5)
    exported = []
    for each in (eager, compiled):
        shardwright("export", f"run_dir={each}")
        exported.append(sorted(path.name for path in (each / "export").iterdir()))
    assert exported[0] == exported[1]
