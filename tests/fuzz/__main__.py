"""Fuzzes a copy of the package whose C extensions are built with AddressSanitizer. Needs gcc."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTENSIONS = PROJECT["tool"]["setuptools"]["ext-modules"]


def build_sanitised(folder):
    """Put the package in `folder`, with every extension that pyproject.toml lists."""
    leave_out = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "shardwright", folder / "shardwright", ignore=leave_out)
    (folder / "tests").symlink_to(ROOT / "tests")
    for extension in EXTENSIONS:
        flags = [*extension.get("extra-compile-args", []), *extension.get("extra-link-args", [])]
        flags += ["-O1", "-g", "-fsanitize=address", f"-I{sysconfig.get_path('include')}"]
        output = folder / f"{extension['name'].replace('.', '/')}.abi3.so"
        command = ["gcc", "-shared", "-fPIC", *extension["sources"], *flags, "-o", output]
        subprocess.run(command, cwd=ROOT, check=True)


def sanitiser_environment(folder):
    # libstdc++ is preloaded too, or the sanitiser cannot intercept torch's C++ exceptions.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONPATH": str(folder),
        # The sanitiser sees only what comes from malloc, and nothing inside these two's own pools.
        "PYTHONMALLOC": "malloc",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "OMP_NUM_THREADS": "1",
    }


def run_ranks(folder, ranks):
    """Run this command again on each rank. Returns 0, or the status of the first to fail."""
    environment = sanitiser_environment(folder)
    command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:], "--rank"]
    processes = [
        subprocess.Popen([*command, str(rank)], cwd=folder, env=environment)
        for rank in range(ranks)
    ]
    try:
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def fuzz(arguments):
    """One rank's work, in the folder of the sanitised package."""
    import torch.distributed as dist

    import shardwright
    from shardwright.sharding.extension import load
    from tests.fuzz.targets import COLLECTIVE, TARGETS, run_case

    def run(target):
        for seed in range(arguments.seed, arguments.seed + arguments.cases):
            if arguments.rank == 0:  # a crash leaves this line as its last word
                print(f"\r{target}: seed {seed} ", end="", flush=True)
            run_case(target, seed)
        if arguments.rank == 0:
            print("passed")

    assert Path(shardwright.__file__).is_relative_to(Path.cwd())
    for name in (extension["name"] for extension in EXTENSIONS):
        if load(name) is None and arguments.rank == 0:
            print(f"not fuzzed, since it cannot run here: {name}")
    targets = arguments.targets or list(TARGETS)
    if not set(targets) <= set(TARGETS):
        sys.exit(f"choose targets from: {', '.join(TARGETS)}")
    rendezvous = f"file://{Path.cwd()}/rendezvous"
    dist.init_process_group("gloo", rendezvous, rank=arguments.rank, world_size=arguments.ranks)
    for target in targets:
        if target in COLLECTIVE:
            run(target)
    dist.barrier()
    dist.destroy_process_group()
    for target in targets:
        if target not in COLLECTIVE and arguments.rank == 0:
            run(target)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all in tests/fuzz/targets.py")
    parser.add_argument("--cases", type=int, default=200, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--ranks", type=int, default=1, help="for the lookups")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank is not None:
        return fuzz(arguments)
    with tempfile.TemporaryDirectory() as folder:
        build_sanitised(Path(folder))
        return run_ranks(Path(folder), arguments.ranks)


if __name__ == "__main__":
    sys.exit(main())
