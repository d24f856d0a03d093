"""A daily job on MovieTweetings: its AUC, the size of its exports, and the predictor's latency."""

import argparse
import csv
import gzip
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import torch
from safetensors.torch import load_file

from benchmarks import harness
from benchmarks.tuning import run
from shardwright.trainer.tasks.click.standalone.model import Model

DAY_ROWS = 30_000
TAIL_ROWS = 10_000
RANKS = (1, 3, 2)
SETTINGS = [
    *("data=table", "data.label=label", "data.categorical=[user_id,movie_id]"),
    *("data.multi_valued=[genres]", "data.numeric=[year]", "train.shuffle=false"),
]


def cut_into_days(source: Path, folder: Path) -> None:
    """Three days, the three as one file, the tail after them, and a day of a few rows."""
    with gzip.open(source, "rt") as file:
        header, *rows = csv.reader(file)
    rows.sort(key=lambda row: int(row[header.index("timestamp")]))
    parts = {f"day_{day}": rows[day * DAY_ROWS :][:DAY_ROWS] for day in range(3)}
    parts |= {
        "all": rows[: 3 * DAY_ROWS],
        "tail": rows[-TAIL_ROWS:],
        "few": rows[-TAIL_ROWS:][:150],
    }
    for name, part in parts.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *part])


def train(folder: Path, name: str, rows: str, keys: list[str]) -> float:
    """Returns the AUC on the tail."""
    files = [f"data.path={folder}/{rows}.csv", f"data.eval_path={folder}/tail.csv"]
    run("train", [*SETTINGS, *files, f"data.cache_dir={folder}/cache", *keys], folder / name)
    return float(json.loads((folder / name / "summary.json").read_text())["eval"]["auc"])


def measure_auc(folder: Path, ids: str) -> list[str]:
    keys = [f"data.ids={ids}", "model.dim=64"]
    whole = train(folder, f"{ids}_all", "all", keys)
    for day, ranks in enumerate(RANKS):
        earlier = [f"checkpoint.continue_from={folder}/{ids}_{day - 1}"] if day else []
        more = [*earlier, f"cluster.world_size={ranks}"]
        continued = train(folder, f"{ids}_{day}", f"day_{day}", [*keys, *more])
    return [f"`{ids}`", f"{whole:.4f}", f"{continued:.4f}", f"{continued - whole:+.4f}"]


def export(folder: Path, source: str, name: str, *keys: str) -> int:
    """Returns the bytes of its tables."""
    run("export", [f"to={folder / name}", *keys], folder / source)
    return sum(file.stat().st_size for file in (folder / name).glob("table*"))


def measure_exports(folder: Path) -> None:
    earlier = f"checkpoint.continue_from={folder}/vocabulary_2"
    train(folder, "few", "few", ["model.dim=64", earlier])
    titles = "tables, of fp32", "largest change in a score", "a delta's rows", "its tables"
    harness.print_row("precision", *titles, header=True)
    sizes = {}
    for precision in ("fp32", "bf16", "int8"):
        sizes[precision] = export(
            folder, "vocabulary_2", precision, f"export.precision={precision}"
        )
        delta = f"{precision}_delta"
        delta_bytes = export(folder, "few", delta, f"export.since={folder / precision}")
        about = json.loads((folder / precision / "model.json").read_text())
        changed = sum(len(load_file(file)["ids"]) for file in (folder / delta).glob("table*"))
        harness.print_row(
            f"`{precision}`",
            f"{sizes[precision] / sizes['fp32']:.3f}",
            f"{about['score_change']['largest']:.1g}" if "score_change" in about else "",
            f"{changed / sum(table['rows'] for table in about['tables']):.2%}",
            f"{delta_bytes / sizes[precision]:.2%}",
        )


def measure_latency(folder: Path) -> None:
    """Each call has other rows."""
    rows = pyarrow.csv.read_csv(folder / "tail.csv").to_pylist()
    torch.set_num_threads(1)
    harness.print_row("export", "1 row, ms", "500 rows, ms", header=True)
    for names in (["fp32"], ["int8"], ["int8", "int8_delta"]):
        model = Model(*(folder / name for name in names))
        cells = []
        for count in (1, 500):
            times = []
            for start in np.random.default_rng(0).integers(len(rows) - count, size=500):
                started = time.perf_counter()
                model(rows[start : start + count])
                times.append(1000 * (time.perf_counter() - started))
            cells.append(f"{statistics.median(times):.2f} ({np.percentile(times, 99):.2f})")
        harness.print_row(f"`{names[0]}`" + (" with a delta" if names[1:] else ""), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds movietweetings/")
    arguments = parser.parse_args()
    harness.print_host()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut_into_days(arguments.data / "movietweetings/ratings.csv.gz", folder)
        harness.print_row("`data.ids`", "one run", "three days", "difference", header=True)
        for ids in ("vocabulary", "dynamic"):
            harness.print_row(*measure_auc(folder, ids))
        measure_exports(folder)
        measure_latency(folder)


if __name__ == "__main__":
    main()
