"""Chooses the settings of +experiment=movietweetings on a validation split, then tests them once.

The last 10% of the rows are the test rows, and the 10% before them the validation rows.
"""

import argparse
import gzip
import random
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks import harness
from shardwright.conf.compose import load_config
from shardwright.sharding.ranks import Ranks
from shardwright.trainer.build import build_trainer, total_steps

SPACE = {
    "model": ["dlrm", "dcnv2"],
    "model.dim": [8, 16, 32],
    "model.init_std": [0.003, 0.01],
    "data.min_count": [1, 2],
    "train.epochs": [1, 2, 3],
    "optim.tables.lr": [0.01, 0.02, 0.04, 0.08],
    "optim.dense.lr": [0.0005, 0.002],
    "optim.schedule.decay": ["constant", "polynomial"],
}
COLUMNS = [
    "data=table",
    "data.label=label",
    "data.categorical=[user_id,movie_id]",
    "data.multi_valued=[genres]",
    "data.numeric=[year]",
]


def auc(overrides: list[str]) -> float:
    config = load_config(overrides)
    trainer, _ = build_trainer(config, Ranks(torch.device("cpu")))
    for step in range(total_steps(config, trainer.order)):
        trainer.step(step + 1)
    return trainer.evaluate()["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="ratings.csv.gz, in time order")
    parser.add_argument("--trials", type=int, default=40, help="0 only tests the preset")
    arguments, draws = parser.parse_args(), random.Random(0)
    torch.set_num_threads(1)
    lines = gzip.decompress(arguments.ratings.read_bytes()).splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "seen").write_bytes(b"".join(lines[: 1 + (len(lines) - 1) * 9 // 10]))
        split = [
            f"data.path={folder}/seen",
            f"data.eval_fraction={1 / 9}",
            f"data.cache_dir={folder}",
        ]
        for trial in range(arguments.trials):
            if not trial:
                harness.print_row("validation AUC", "settings", header=True)
            settings = [f"{key}={draws.choice(values)}" for key, values in SPACE.items()]
            harness.print_row(f"{auc([*COLUMNS, *split, *settings]):.4f}", " ".join(settings))
    if not arguments.trials:
        preset = ["+experiment=movietweetings", f"data.path={arguments.ratings}"]
        found = [auc([*preset, f"seed={seed}"]) for seed in range(5)]
        print(f"Test AUC {statistics.mean(found):.4f}, from {min(found):.4f} to {max(found):.4f}")


if __name__ == "__main__":
    main()
