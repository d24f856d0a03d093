"""Chooses the settings of +experiment=movietweetings on validation splits, or tests the preset.

The last tenth of the rows is for the test. Each of the six tenths before it validates a model that
was trained on all earlier rows.
"""

import argparse
import gzip
import itertools
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.large_batch import auc

# Earlier searches on these splits ruled out hidden layers, DCNv2, wide tables and no decay.
SPACE = {
    "model.dim": [1, 2],
    "model.pooling": ["sum", "mean"],
    "+data.per_column.user_id.min_count": [1, 2],
    "optim.tables.weight_decay": [3e-4, 6e-4],
}
COMMON = [
    "model.top=[]",
    "model.bottom=[]",
    "train.batch_size=1024",
    "train.epochs=8",
    "optim.tables.lr=0.1",
    "optim.dense.lr=0.01",
    "optim.dense.weight_decay=1e-3",
    "optim.schedule.decay=polynomial",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="ratings.csv.gz, in time order")
    parser.add_argument("--test", action="store_true", help="test the preset, and search nothing")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    lines = gzip.decompress(arguments.ratings.read_bytes()).splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        splits = {}
        for tenths in range(4, 10):
            path = Path(folder, str(tenths))
            path.write_bytes(b"".join(lines[: 1 + (len(lines) - 1) * tenths // 10]))
            splits[path] = [*COMMON, f"data.cache_dir={folder}", f"data.eval_fraction={1 / tenths}"]
        for values in () if arguments.test else itertools.product(*SPACE.values()):
            settings = [f"{key}={value}" for key, value in zip(SPACE, values, strict=True)]
            found = statistics.mean(auc(path, keys + settings) for path, keys in splits.items())
            print(f"{found:.4f}", *settings, flush=True)
    if arguments.test:
        cases = {
            "the preset": ["+experiment=movietweetings"],
            "defaults, vocabulary": [],
            "defaults, dynamic tables": ["data.ids=dynamic"],
        }
        for name, keys in cases.items():
            found = [auc(arguments.ratings, [*keys, f"seed={n}"]) for n in range(5)]
            print(f"{name}: {statistics.mean(found):.4f}, {min(found):.4f} to {max(found):.4f}")


if __name__ == "__main__":
    main()
