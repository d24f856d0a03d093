"""The retrieval models with their defaults on 2 ranks: on public logs, and on a large catalogue.

Held-out rows are scored once, at the end of a run. With --validation their scores are not shown.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.tuning import run
from shardwright.units import MIB

SCORES = ("recall@10", "ndcg@10", "recall@20", "ndcg@20")


def public_logs(root: Path) -> dict[str, list[str]]:
    beauty = [f"data.path={root}/amazon-beauty/interactions.csv.gz", "data.time=position"]
    gowalla = [
        f"data.path={root}/gowalla/train.csv.gz",
        f"data.eval_path={root}/gowalla/test.csv.gz",
    ]
    return {"beauty": [*beauty, "model=sasrec"], "gowalla": [*gowalla, "model=two_tower"]}


def measure_recall(name: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    keys = ["data=interactions", *public_logs(arguments.data)[name], "cluster.world_size=2"]
    seconds, _ = run("train", [*keys, *arguments.set], folder)
    summary = json.loads((folder / "summary.json").read_text())
    scores = summary["validation" if arguments.validation else "eval"]
    shown = (f"{scores[key]:.4f}" if key in scores else "" for key in SCORES)
    return [
        name,
        *shown,
        f"{summary['best_step']:,} of {summary['steps']:,}",
        f"{seconds / 60:.1f}",
    ]


def write_large_log(path: Path, items: int, users: int) -> None:
    """Each item has one row, and a fifth as many rows go to popular items."""
    rng = np.random.default_rng(0)
    popular = (items ** rng.random(items // 5)).astype(np.int64)
    item = rng.permutation(np.concatenate([np.arange(items), popular]))
    user = rng.integers(users, size=len(item))
    pq.write_table(pa.table({"user_id": user, "item_id": item, "time": np.arange(len(item))}), path)


def measure_large(model: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    """It trains for 100 steps, and ranks the catalogue for a few hundred users at a time."""
    (folder / "users.csv").write_text("user_id\n" + "".join(f"{user}\n" for user in range(200)))
    keys = ["data=interactions", f"data.path={folder}/log.parquet", "data.time=time"]
    keys += [f"data.cache_dir={folder}/cache", "data.validation_users=200", f"model={model}"]
    keys += [f"data.eval_fraction={200 / arguments.items}", "train.max_steps=100"]
    preparing, _ = run("prepare", keys, folder / model)
    training, _ = run("train", [*keys, "cluster.world_size=2", *arguments.set], folder / model)
    recommending, _ = run(
        "recommend", [f"input={folder}/users.csv", "cluster.world_size=2"], folder / model
    )
    summary = json.loads((folder / model / "summary.json").read_text())
    peaks = list(zip(summary["peak_rss_bytes"], summary["estimated_peak_bytes"], strict=True))
    return [
        f"`{model}`",
        *(f"{seconds:.0f}" for seconds in (preparing, training, recommending)),
        ", ".join(f"{peak / MIB:,.0f}" for peak, _ in peaks),
        ", ".join(f"{estimate / peak - 1:+.1%}" for peak, estimate in peaks),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds amazon-beauty/ and gowalla/")
    parts = ["beauty", "gowalla", "large"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--items", type=int, default=10**7, help="of the large catalogue")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    harness.print_host()
    if names := [name for name in arguments.parts if name != "large"]:
        harness.print_row("data", *SCORES, "best step", "minutes", header=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            harness.print_row(*measure_recall(name, arguments, Path(folder)))
    if "large" in arguments.parts:
        titles = (
            "prepare, s",
            "train, s",
            "recommend, s",
            "peak by rank, MiB",
            "the dry run's error",
        )
        harness.print_row("model", *titles, header=True)
        with tempfile.TemporaryDirectory() as folder:
            write_large_log(Path(folder, "log.parquet"), arguments.items, arguments.items // 50)
            for model in ("two_tower", "sasrec"):
                harness.print_row(*measure_large(model, arguments, Path(folder)))


if __name__ == "__main__":
    main()
