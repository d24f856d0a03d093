"""Under each framework, a run that is saved on 2 ranks and resumed on 3 equals the plain one."""

import shutil

import pytest
import safetensors.torch
import torch
import transformers

import shardwright as sw
from examples.with_transformers import language_model
from tests.support.commands import ROOT
from tests.support.forks import script
from tests.support.ranker import RULES, Ranker, assert_trained
from tests.support.reference import assert_same_state

JOBS = ROOT / "tests/full/frameworks"


def test_lightning_resumes_and_its_checkpoint_loads_alone(tmp_path):
    for epochs, ranks in [(1, 2), (2, 3)]:
        script(JOBS / "lightning_job.py", tmp_path, epochs, ranks=ranks)
        assert_trained(torch.load(tmp_path / f"after_{epochs}.pt"), epochs)
    names = sorted(path.name for path in (tmp_path / "saved").iterdir())
    assert names == ["epoch=1-step=6.ckpt", "last.ckpt"]

    alone = torch.nn.ModuleDict({"net": sw.shard(Ranker(dynamic=True), optimizer=RULES)})
    sw.load_checkpoint(tmp_path / "saved/last.ckpt", {"state_dict": alone})
    assert_trained(sw.full_state_dict(alone["net"]), 2)


def test_lightning_refuses_to_spawn():
    with pytest.raises(sw.ShardwrightError, match="start_method='spawn'"):
        sw.LightningStrategy(start_method="spawn")


def test_accelerate_resumes(tmp_path):
    for epochs, ranks in [(1, 2), (2, 3)]:
        script(JOBS / "accelerate_job.py", tmp_path, epochs, ranks=ranks)
        saved = safetensors.torch.load_file(tmp_path / f"after_{epochs}/model.safetensors")
        assert_trained(saved, epochs)


def test_transformers_with_any_module(tmp_path):
    for epochs, ranks in [(1, 2), (2, 3)]:
        script(JOBS / "transformers_job.py", tmp_path, epochs, ranks=ranks)
        saved = safetensors.torch.load_file(tmp_path / f"after_{epochs}/model.safetensors")
        assert_trained(saved, epochs)


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_a_model_of_tables_alone(tmp_path, framework):
    script(JOBS / "tables_alone_job.py", tmp_path, framework, ranks=2)


def pretrained(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()


def test_transformers_with_a_tied_head(tmp_path):
    job, stock, sharded = JOBS / "gpt2_job.py", tmp_path / "stock", tmp_path / "sharded"
    script(job, stock, "stock")

    def check():
        assert_same_state(pretrained(sharded / "best"), pretrained(stock / "checkpoint-3"))
        last = language_model()
        sw.load_checkpoint(sharded / "checkpoint-6/shardwright", {"model": last})
        assert_same_state(last.state_dict(), pretrained(stock / "checkpoint-6"))

    script(job, sharded, "sharded", ranks=2)
    check()
    shutil.rmtree(sharded / "best")
    shutil.rmtree(sharded / "checkpoint-6")
    script(job, sharded, "sharded", sharded / "checkpoint-3", ranks=3)
    check()


@pytest.mark.parametrize(
    ("framework", "saved"),
    [
        ("lightning", "last.ckpt"),
        ("accelerate", "shardwright"),
        ("transformers", "checkpoint-60/shardwright"),
    ],
)
def test_example_saves_and_resumes(tmp_path, framework, saved):
    """Only a run that reads the checkpoint can find it damaged."""
    command = ROOT / f"examples/with_{framework}.py", tmp_path / "saved"
    for _ in range(2):
        script(*command, ranks=2)
        assert (tmp_path / "saved" / saved / "checkpoint.json").exists()
    for manifest in tmp_path.rglob("checkpoint.json"):
        manifest.write_text("{")
    assert "checkpoint.json" in script(*command, ranks=2, ok=False).stderr
