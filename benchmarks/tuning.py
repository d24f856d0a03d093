"""`shardwright tune` with its default budget, beside an untuned one-hot logistic regression.

Each figure is the mean over the seeds, on held-out rows that each run scores once. With
--validation it is on the rows that the search chooses by, which flatters the search.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

from benchmarks import harness
from benchmarks.tuning_data import DATA_SETS, DataSet
from shardwright.trainer.tuning.split import count_validation_rows

HAND_SET_DCNV2 = ["model=dcnv2", "optim.tables.lr=0.1", "model.init_std=0.1", "train.epochs=5"]


def baselines(data: DataSet, train_rows: int, stop: int) -> list[float]:
    """The scores of the regression and of boosted trees on the rows from `train_rows` to `stop`."""
    columns = {
        name: column[:stop] for name, column in data.columns.items() if name not in data.unused
    }
    labels = columns.pop("label").astype(int)
    train = slice(train_rows)
    one_hot = []
    dense = []
    for name, column in columns.items():
        if name in data.numeric:
            values = column.astype(float)[:, None]
            one_hot.append(sparse.csr_array(StandardScaler().fit(values[train]).transform(values)))
            dense.append(values)
        elif name in data.multi_valued:
            bags = CountVectorizer(token_pattern=r"[^|]+").fit(column[train]).transform(column)
            one_hot.append(bags)
            dense.append(bags.toarray())
        else:
            ids = column.astype(str)[:, None]
            one_hot.append(OneHotEncoder(handle_unknown="ignore").fit(ids[train]).transform(ids))
            means = TargetEncoder()  # trees take no more than 255 categories
            crossed = means.fit_transform(ids[train], labels[train])
            dense.append(np.concatenate([crossed, means.transform(ids[train_rows:])]))
    models = [
        (LogisticRegression(max_iter=2000), sparse.hstack(one_hot).tocsr()),
        (HistGradientBoostingClassifier(random_state=0), np.hstack(dense)),
    ]
    metric = roc_auc_score if data.metric == "auc" else log_loss
    scores = []
    for model, inputs in models:
        model.fit(inputs[train], labels[train])
        scores.append(metric(labels[train_rows:], model.predict_proba(inputs[train_rows:])[:, 1]))
    return scores


def run(command: str, overrides: list[str], folder: Path) -> tuple[float, float]:
    """Returns the seconds that the command took, and its CPU seconds."""
    started = time.perf_counter()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    cli = [sys.executable, "-m", "shardwright.launch.cli", command]
    subprocess.run([*cli, *overrides, f"run_dir={folder}"], check=True, stdout=sys.stderr)
    return time.perf_counter() - started, sum(
        resource.getrusage(resource.RUSAGE_CHILDREN)[:2]
    ) - before


def measure(name: str, arguments: argparse.Namespace, folder: Path) -> list[str]:
    """One row of the table."""
    data = DATA_SETS[name](arguments.data)
    overrides = data.write(folder)
    if arguments.validation:
        fitted = data.train_rows - count_validation_rows(data.train_rows)
        marks = baselines(data, fitted, data.train_rows)
        overrides = [each for each in overrides if not each.startswith("data.eval_path")]
        overrides.append("data.eval_fraction=0")
    else:
        marks = baselines(data, data.train_rows, len(data.columns["label"]))
    tuned = []
    hand_set = []
    times = []
    for seed in arguments.seeds:
        keys = [*overrides, f"seed={seed}"]
        times.append(run("tune", [*keys, *arguments.set], folder / f"tune_{seed}"))
        if arguments.validation:
            scores = json.loads((folder / f"tune_{seed}/tuning/search.json").read_text())
            scores = scores["winner"]["scores"]
        else:
            scores = json.loads((folder / f"tune_{seed}/summary.json").read_text())["eval"]
        tuned.append(scores[data.metric])
        if name == "planted":
            if arguments.validation:
                keys.append(f"data.eval_fraction={1 - fitted / data.train_rows}")
            run("train", [*keys, *HAND_SET_DCNV2], folder / f"dcnv2_{seed}")
            summary = json.loads((folder / f"dcnv2_{seed}/summary.json").read_text())
            hand_set.append(summary["eval"][data.metric])
    return [
        name,
        "AUC" if data.metric == "auc" else "log loss",
        *(f"{mark:.4f}" for mark in marks),
        f"{statistics.mean(hand_set):.4f}" if hand_set else "",
        f"{statistics.mean(tuned):.4f}",
        ", ".join(f"{score:.4f}" for score in tuned),
        *(f"{statistics.mean(seconds):.0f}" for seconds in zip(*times, strict=True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds movietweetings/, adult/ and census-income/")
    parser.add_argument("--sets", nargs="+", choices=DATA_SETS, default=list(DATA_SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true", help="score no held-out row")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for `tune`")
    arguments = parser.parse_args()
    baseline_titles = ("regression", "boosted trees", "hand-set DCNv2")
    titles = ("data", "metric", *baseline_titles, "`tune`", "by seed", "seconds", "CPU seconds")
    harness.print_row(*titles, header=True)
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as folder:
            harness.print_row(*measure(name, arguments, Path(folder)))


if __name__ == "__main__":
    main()
