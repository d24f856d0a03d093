"""SGD, Adagrad and LAMB on MovieTweetings, at batch 256 and at 16,384 reached by accumulation.

Rates and epochs are chosen on the last tenth of the training rows. Only the choice is then trained
on all training rows and scored on the held-out ones.
"""

import argparse
import gzip
import itertools
import tempfile
from pathlib import Path

import torch

from benchmarks import harness
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer, total_steps

COLUMNS = [
    "data=table",
    "data.label=label",
    "data.categorical=[user_id,movie_id]",
    "data.multi_valued=[genres]",
    "data.numeric=[year]",
]
BATCHES = {256: ([], [2]), 16384: (["train.accumulation_steps=8"], [6, 10])}
# Dense rates, then table rates. All decay linearly to 0.
RATES = {
    ("sgd", 256): ([0.1, 0.3], [10, 30]),
    ("sgd", 16384): ([0.1, 0.3], [100, 300]),
    ("adagrad", 256): ([0.01, 0.03], [0.01, 0.03]),
    ("adagrad", 16384): ([0.01, 0.03], [0.01, 0.03]),
    ("lamb", 256): ([0.003, 0.01], [0.01, 0.03, 0.1]),
    ("lamb", 16384): ([0.01, 0.03], [0.1, 0.2]),
}


def auc(path: Path, overrides: list[str]) -> float:
    """In one process, which gives what any number of ranks would."""
    config = load_config([*COLUMNS, f"data.path={path}", *overrides])
    trainer, _ = build_trainer(config, Communicator(torch.device("cpu")))
    try:
        for step in range(total_steps(config, trainer.sampler)):
            trainer.step(step + 1)
        return trainer.evaluate()["auc"]
    except ValueError:  # diverged
        return 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="ratings.csv.gz")
    parser.add_argument("--batches", type=int, nargs="+", default=list(BATCHES))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    header, *rows = gzip.decompress(arguments.ratings.read_bytes()).splitlines(keepends=True)
    titles = ("optimizer", "batch", "dense rate", "table rate", "epochs", "AUC", "AUC in bf16")
    harness.print_row(*titles, header=True)
    with tempfile.TemporaryDirectory() as folder:
        training = Path(folder, "training.csv")
        training.write_bytes(b"".join([header, *rows[: len(rows) * 9 // 10]]))
        for (name, batch), rates in RATES.items():
            if batch not in arguments.batches:
                continue
            extra, epochs = BATCHES[batch]
            fixed = [f"train.batch_size={batch}", f"optim.dense.name={name}", *extra]
            fixed += [f"optim.tables.name={name}", f"data.cache_dir={folder}"]
            fixed += [
                "optim.schedule.decay=polynomial",
                *["optim.tables.eps=1e-4"] * (name == "lamb"),
            ]
            trials = {
                (dense, tables, passes): [
                    *fixed,
                    f"optim.dense.lr={dense}",
                    f"optim.tables.lr={tables}",
                    f"train.epochs={passes}",
                ]
                for dense, tables, passes in itertools.product(*rates, epochs)
            }
            best, chosen = max(trials.items(), key=lambda trial: auc(training, trial[1]))
            bf16 = [f"train.{key}precision=bf16" for key in ("", "dense_", "table_", "exchange_")]
            scores = (f"{auc(arguments.ratings, o):.4f}" for o in (chosen, chosen + bf16))
            harness.print_row(name, f"{batch:,}", *best, *scores)


if __name__ == "__main__":
    main()
