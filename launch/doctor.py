"""Check that torch, FBGEMM and the GPU stack fit each other and this host, and say how to mend
them if not. On a GPU, compare the Triton kernels with the portable ones, so that kernel=auto may
take them."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from shardwright.errors import ShardwrightError

# The FBGEMM that was built for each supported torch, the newest last.
FBGEMM_FOR_TORCH = {"2.11": "1.6.0", "2.12": "1.7.0", "2.13": "1.8.0"}
_DISTRIBUTIONS = ("shardwright", "torch", "fbgemm-gpu-cpu", "fbgemm-gpu", "torchrec", "triton")

# In a child process, because a library built for another torch can crash the one that loads it.
_PROBE = """
import json, logging
logging.disable()
import torch
gpu = torch.accelerator.is_available() and not torch.backends.mps.is_available()
print(json.dumps({"gpu": gpu}), flush=True)
from shardwright.sharding import extension
print(json.dumps({"c_kernels": extension.describe(extension.TABLES)}), flush=True)
import fbgemm_gpu
print(json.dumps({"fbgemm_build": getattr(fbgemm_gpu, "__variant__", "unknown")}), flush=True)
import shardwright as sw
bag = torch.nn.EmbeddingBag.from_pretrained(torch.ones(4, 3), freeze=False, mode="sum")
sw.shard(bag, optimizer=sw.TableOptimizer("sgd", lr=1.0), kernel="fbgemm")
bag(torch.tensor([[1, 1]])).sum().backward()
sw.get_fused_optimizers(bag).step()
assert bag(torch.tensor([[1], [2]])).tolist() == [[-1] * 3, [1] * 3], "its results are wrong"
"""


@dataclass(frozen=True)
class Findings:
    versions: dict[str, str]  # of the distributions that are installed
    gpu: bool = False
    failure: str | None = None  # of a lookup and an update on FBGEMM
    fbgemm_build: str | None = None  # "cpu", "cuda" or "rocm", if one loads
    c_kernels: str | None = None  # which build of ours loads, or why none does


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(f"usage: shardwright doctor\n\n{__doc__}")
        return 0
    findings = examine()
    print(f"python {sys.version.split()[0]}")
    for name, version in findings.versions.items():
        print(name, version)
    if findings.failure is None:
        print(f"FBGEMM: the {findings.fbgemm_build} build loads, and gives the right result")
    if findings.c_kernels:
        print("C kernels:", findings.c_kernels)
    print("GPU:", "found" if findings.gpu else "none", flush=True)
    gpu_status = 0
    if findings.gpu or shutil.which("nvidia-smi"):
        # In a child process too, since a wrong kernel can crash it. It prints its own errors.
        check = [sys.executable, "-m", "shardwright.launch.gpu_check"]
        gpu_status = subprocess.run(check).returncode
    problems = [diagnose(findings)]
    if gpu_status < 0:
        problems.append(f"the check of the GPU was ended by signal {-gpu_status}")
    if any(problems):
        raise ShardwrightError("\n".join(filter(None, problems)))
    if gpu_status:
        return 1
    print("All is well.")
    return 0


def examine() -> Findings:
    versions = {}
    for name in _DISTRIBUTIONS:
        distribution = next(iter(metadata.distributions(name=name)), None)
        if distribution:
            versions[name] = distribution.version
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    reported: dict[str, Any] = {}
    for line in probe.stdout.splitlines():
        if line.startswith('{"'):
            reported |= json.loads(line)
    failure = None
    if probe.returncode:
        lines = probe.stderr.strip().splitlines()
        failure = lines[-1][:300] if lines else f"exit status {probe.returncode}"
    return Findings(versions, failure=failure, **reported)


def diagnose(findings: Findings) -> str | None:
    """The problem and its fix, if there is one."""
    versions = findings.versions
    builds = [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in versions]
    torch = versions.get("torch", "(not installed)")
    pair = f"torch {torch} with " + " and ".join(f"{name} {versions[name]}" for name in builds)
    release = ".".join(torch.split(".")[:2])
    supported = release in FBGEMM_FOR_TORCH
    if not supported:
        problem = f"torch {torch} is not one of {', '.join(FBGEMM_FOR_TORCH)}"
    elif not builds and findings.gpu:
        return None  # FBGEMM serves only tables on the CPU
    elif not builds:
        problem = f"FBGEMM is not installed beside torch {torch}, so only slower kernels can run"
    elif not all(_made_for(versions[name], torch) for name in builds):
        problem = f"{pair}: this FBGEMM was built for another torch"
    elif findings.failure is None:
        return None
    elif "fbgemm-gpu" in builds and not findings.gpu:
        problem = f"{pair}: fbgemm-gpu is the CUDA build, which does not load on a host with no GPU"
    else:
        problem = f"{pair} does not work: {findings.failure}"
    right_build = "fbgemm-gpu" if findings.gpu and "fbgemm-gpu" in builds else "fbgemm-gpu-cpu"
    if supported:
        torch = torch.partition("+")[0]  # so pip keeps the torch that is there
    else:
        *_, release = FBGEMM_FOR_TORCH
        torch = f"{release}.0"
    return (
        f"{problem}. To mend it:\n  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu\n"
        f"  pip install torch=={torch} {right_build}=={FBGEMM_FOR_TORCH[release]}"
    )


def _made_for(fbgemm: str, torch: str) -> bool:
    """FBGEMM 1.N is built for torch 2.(N + 5). Other schemes, such as nightlies, pass."""
    major, _, after_major = fbgemm.partition(".")
    minor = after_major.partition(".")[0]
    if major != "1" or not minor.isdigit():
        return True
    return torch.startswith(f"2.{int(minor) + 5}.")
