"""Check that torch and FBGEMM fit each other and this host, and say how to mend them if not."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from shardwright.errors import ShardwrightError

TORCH, FBGEMM = "2.13.0", "1.8.0"

# In a child process, because a library built for another torch can crash the one that loads it.
_PROBE = """
import json, logging
logging.disable()
import torch
print(json.dumps({"gpu": torch.cuda.is_available()}), flush=True)
import fbgemm_gpu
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
    gpu: bool
    failure: str | None  # of a lookup and an update on FBGEMM


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(f"usage: shardwright doctor\n\n{__doc__}")
        return 0
    findings = examine()
    print(f"python {sys.version.split()[0]}")
    for name, version in findings.versions.items():
        print(name, version)
    print("GPU:", "found" if findings.gpu else "none")
    if problem := diagnose(findings):
        raise ShardwrightError(problem)
    print("All is well: FBGEMM loads, and its lookup and update give the right result.")
    return 0


def examine() -> Findings:
    versions = {}
    for name in ("shardwright", "torch", "fbgemm-gpu-cpu", "fbgemm-gpu", "torchrec"):
        distribution = next(iter(metadata.distributions(name=name)), None)
        if distribution:
            versions[name] = distribution.version
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    gpu = bool(probe.stdout) and json.loads(probe.stdout.splitlines()[0])["gpu"]
    failure = None
    if probe.returncode:
        lines = probe.stderr.strip().splitlines()
        failure = lines[-1][:300] if lines else f"exit status {probe.returncode}"
    return Findings(versions, gpu, failure)


def diagnose(findings: Findings) -> str | None:
    """The problem and its fix, if there is one."""
    versions = findings.versions
    builds = [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in versions]
    torch = versions.get("torch", "(not installed)")
    pair = f"torch {torch} with " + " and ".join(f"{name} {versions[name]}" for name in builds)
    if not builds:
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
    return (
        f"{problem}. To mend it:\n  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu\n"
        f"  pip install torch=={TORCH} {right_build}=={FBGEMM}"
    )


def _made_for(fbgemm: str, torch: str) -> bool:
    """FBGEMM 1.N is built for torch 2.(N + 5). Other schemes, such as nightlies, pass."""
    major, _, after_major = fbgemm.partition(".")
    minor = after_major.partition(".")[0]
    if major != "1" or not minor.isdigit():
        return True
    return torch.startswith(f"2.{int(minor) + 5}.")
