"""Prints the tables of docs/benchmarks.md that compare our speed on CPUs. It needs 2 idle cores."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.speed import ablation, accumulation, end_to_end, lead, optimizers, works
from shardwright.trainer.models.race import race

PARTS = ("lead", "own_model", "ablation", "accumulation", "optimizers", "end_to_end")


def _lead(arguments: argparse.Namespace) -> None:
    """bf16 is timed where the CPU has instructions for it. Elsewhere its ratios say nothing."""
    seconds = race("fp32").items()
    print("Dense kernels, ms a pass: " + ", ".join(f"{k} {s * 1e3:.1f}" for k, s in seconds))
    lead.compare(arguments.works, "fp32", arguments.baseline, arguments.rounds)
    presets = [work for work in arguments.works if work in works.PRESETS]
    if presets and "avx512_bf16" in Path("/proc/cpuinfo").read_text().split():
        print()
        lead.compare(presets, "bf16", arguments.baseline, arguments.rounds)


def _own_model() -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = [f"--nproc-per-node={works.RANKS}", "-m", "benchmarks.speed.own_model"]
    result = subprocess.run([*torchrun, *job], stderr=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--works", nargs="+", default=list(works.WORKS), choices=list(works.WORKS))
    parser.add_argument("--baseline", type=Path, help="a folder with another version installed")
    parser.add_argument("--rounds", type=int, default=1, help="launches of each contender")
    arguments = parser.parse_args()
    parts = {
        "lead": lambda: _lead(arguments),
        "own_model": _own_model,
        "ablation": lambda: ablation.compare(arguments.rounds),
        "accumulation": lambda: accumulation.compare(arguments.rounds),
        "optimizers": optimizers.compare,
        "end_to_end": end_to_end.compare,
    }
    harness.print_host()
    for name in arguments.parts:
        sys.stdout.flush()
        parts[name]()
        print()


if __name__ == "__main__":
    main()
