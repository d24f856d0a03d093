"""The rows a second that one rank's loader builds, on one core: `python -m benchmarks.loader`."""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.criteo_text import write_criteo
from shardwright.conf.compose import load_config
from shardwright.planner.specs.job import rows_built_at_once
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.sampler import Sampler
from shardwright.trainer.loader import Loader
from shardwright.trainer.runtime.process import keep_freed_memory
from shardwright.trainer.tasks.click.task import ClickTask

BATCH_SIZES = (2048, 16_384, 65_536)


def rows_per_second(overrides: list[str], batch_size: int, rows: int) -> float:
    """By CPU time, over about so many shuffled rows."""
    config = load_config(overrides)
    spec = load_task_spec(config, quiet=True)
    comm = Communicator(torch.device("cpu"))
    sampler = Sampler(spec.train_rows, batch_size, config.seed, True, spec.by_blocks)
    loader = Loader(
        ClickTask(spec, comm), comm, passes=1, rows_at_once=rows_built_at_once(spec.tables)
    )
    started = time.thread_time()
    for step in range(1, rows // batch_size + 2):
        loader.training_batches(sampler, step)
    return loader.rows / (time.thread_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the file, and to build")
    rows = parser.parse_args().rows
    keep_freed_memory()  # as a run does
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "criteo.tsv")
        write_criteo(path, rows)
        sources = {
            "prepared Criteo rows": [
                "data=criteo",
                f"data.path={path}",
                f"data.cache_dir={folder}",
            ],
            "synthetic, 26 ids a row": ["+experiment=criteo_kaggle"],
            "synthetic, 214 ids a row": ["+experiment=mlperf_dlrm_dcnv2"],
        }
        print("| rows/s at a batch of |", " | ".join(f"{size:,}" for size in BATCH_SIZES), "|")
        print("| --- |" + " ---: |" * len(BATCH_SIZES))
        for name, overrides in sources.items():
            rates = (rows_per_second(overrides, size, rows) for size in BATCH_SIZES)
            print(f"| {name} |", " | ".join(f"{round(rate, -4):,.0f}" for rate in rates), "|")


if __name__ == "__main__":
    main()
