"""Census-income's two objectives in one run, beside a run for each. The mean AUC over the seeds."""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import harness
from benchmarks.tuning import run
from benchmarks.tuning_data import census

LABELS = {"label": "income over 50K", "never_married": "never married"}


def write_rows(root: Path, folder: Path, validation: bool) -> list[str]:
    """Without the column of education, or that of marital status, which gives the second label."""
    data = census(root)
    columns = dict(data.columns)
    del columns["c4"]
    columns["never_married"] = (columns.pop("c7") == "Never married").astype(int)
    train_rows = data.train_rows
    if validation:
        columns = {name: column[:train_rows] for name, column in columns.items()}
        train_rows = train_rows * 4 // 5
    return replace(data, columns=columns, train_rows=train_rows).write(folder)


def mean_aucs(keys: list[str], labels: list[str], seeds: list[int]) -> dict[str, float]:
    unused = ",".join(LABELS.keys() - labels)
    keys = [*keys, f"data.label=[{','.join(labels)}]", f"data.ignore=[{unused}]"]
    runs = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run("train", [*keys, f"seed={seed}", "checkpoint.keep=0"], Path(folder))
            runs.append(json.loads(Path(folder, "summary.json").read_text())["eval"]["tasks"])
    return {label: statistics.mean(tasks[label]["auc"] for tasks in runs) for label in labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds census-income/")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true", help="score no held-out row")
    parser.add_argument("--set", nargs="+", default=["model=mmoe"], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    harness.print_row("objective", "alone", "together", "difference", header=True)
    with tempfile.TemporaryDirectory() as folder:
        keys = write_rows(arguments.data, Path(folder), arguments.validation)
        keys += ["+experiment=general", *arguments.set]
        together = mean_aucs(keys, list(LABELS), arguments.seeds)
        for label, title in LABELS.items():
            alone = mean_aucs(keys, [label], arguments.seeds)[label]
            both = together[label]
            harness.print_row(title, f"{alone:.4f}", f"{both:.4f}", f"{both - alone:+.4f}")


if __name__ == "__main__":
    main()
