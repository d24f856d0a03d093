"""The programs in examples/ run and learn."""

import pytest

from tests.support.commands import ROOT
from tests.support.forks import script
from tests.support.marks import slow


def losses(done):
    return [float(line.split()[-1]) for line in done.stdout.splitlines() if " loss " in line]


@pytest.mark.slow
def test_two_tower_learns_the_same_when_sharded(shared):
    arguments = ROOT / "examples/two_tower.py", shared / "data/movielens/ratings.csv"
    plain = losses(script(*arguments))
    assert losses(script(*arguments, ranks=2)) == pytest.approx(plain, abs=1e-3)
    assert plain[-1] < 0.62


@pytest.mark.parametrize("name", ["torchrec_dlrm", "several_optimizers", slow("sasrec")])
def test_example_learns(name):
    first, _, last = losses(script(ROOT / f"examples/{name}.py", ranks=2))
    assert last < first / 5


@pytest.mark.slow
def test_matrix_factorisation_learns(shared):
    ratings = shared / "data/movielens/ratings.csv"
    first, _, last = losses(script(ROOT / "examples/matrix_factorisation.py", ratings, ranks=2))
    assert last < 0.8 * first
