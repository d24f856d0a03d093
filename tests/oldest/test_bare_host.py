"""What a GPU host is likely to have: its own torch and Triton, and nothing else of ours."""

import json
import sys
import tomllib
from importlib.util import find_spec

import torch

from tests.support.commands import ROOT, call


def test_this_is_the_oldest_torch_with_no_fbgemm_and_no_extensions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    release = ".".join(torch.__version__.split(".")[:2])
    assert project["project"]["dependencies"][0].startswith(f"torch>={release},")
    extensions = [extension["name"] for extension in project["tool"]["setuptools"]["ext-modules"]]
    assert [name for name in ("fbgemm_gpu", "torchrec", *extensions) if find_spec(name)] == []


def test_the_command_for_a_gpu_host_rehearses_on_the_cpu(tmp_path):
    path = tmp_path / "results.json"
    command = "-m", "benchmarks.gpu_host", "--device=cpu", "--patience=5", f"--to={path}"
    call(sys.executable, *command, cwd=ROOT, timeout=900)
    results = json.loads(path.read_text())
    assert results["complete"]
    assert all(job["status"] == "passed" and job["records"] for job in results["jobs"].values())
    assert "equivalence: triton, 2 ranks over gloo" in results["jobs"]
    assert {finding["what"] for finding in results["findings"]} >= {
        "training: LAMB, 2 ranks over gloo: largest difference from the CPU's losses",
        "our kernel alone: GB/s",
        "tables alone, tiny: auto, speed-up over embedding_bag",
        "bench_kaggle: auto, speed-up over embedding_bag",
    }
