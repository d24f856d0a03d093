"""Our dense kernels are used only where they have beaten torch's."""

import pytest
import torch

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.sharding import extension
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.job import describe_job
from shardwright.trainer.models import race
from shardwright.trainer.models.cpu_kernels import dense, winner


@pytest.fixture(autouse=True)
def no_winner_yet(monkeypatch, tmp_path):
    monkeypatch.delenv(winner.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    dense.use_build(wide=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_race_times_all_that_can_run_and_draws_no_random_number(precision):
    before = torch.get_rng_state()
    seconds = race.race(precision)
    builds = {"avx2": dense.AVX2, "avx512": dense.AVX512}
    assert set(seconds) == {"torch", *(name for name in builds if extension.load(builds[name]))}
    assert all(0 < each < 60 for each in seconds.values())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("fastest", ["torch", "avx2"])
def test_training_and_the_dry_run_follow_the_first_race(monkeypatch, fastest):
    results = [{"torch": 2.0, "avx2": 2.0, "avx512": 3.0} | {fastest: 1.0}]
    monkeypatch.setattr(race, "race", lambda precision: results.pop())
    config = load_config(["data.max_table_rows=100"])
    for _ in range(2):  # a second race would find no result
        trainer, _ = build_trainer(config, Communicator(torch.device("cpu")))
        assert trainer.model.top.use_extension == (fastest != "torch")
    assert fastest == "torch" or dense.FP32.module == dense.AVX2
    job = describe_job(config, load_task_spec(config), world_size=1)
    assert (job.dense.mlp_flops > 0) == (fastest != "torch")


def test_a_damaged_record_is_raced_again(monkeypatch):
    path = winner.record_path("fp32")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xff")
    monkeypatch.setattr(race, "race", lambda precision: {"torch": 1.0})
    assert not race.choose_dense_kernels("fp32")


def test_ours_serve_where_no_record_can_be_kept(tmp_path):
    (tmp_path / "shardwright").write_text("not a folder")
    assert race.choose_dense_kernels("fp32")


def test_the_variable_overrides_the_race(monkeypatch):
    monkeypatch.setenv(winner.VARIABLE, "torch")
    assert not race.choose_dense_kernels("fp32") and not winner.record_path("fp32").exists()
    monkeypatch.setenv(winner.VARIABLE, "avx")
    with pytest.raises(ShardwrightError, match=r"cannot be 'avx'.*avx2"):
        race.choose_dense_kernels("fp32")
