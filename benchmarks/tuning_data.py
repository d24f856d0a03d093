"""The data sets of benchmarks/tuning.py: three public ones, and two that are generated."""

import csv
import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class DataSet:
    """The label is the column `label`. The roles are for the baselines: `tune` infers its own."""

    columns: dict[str, np.ndarray]
    train_rows: int  # the rest are held out
    numeric: tuple[str, ...] = ()
    multi_valued: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    metric: str = "auc"

    def write(self, folder: Path) -> list[str]:
        """Write the rows as two files, and return the overrides that read them."""
        folder.mkdir(parents=True, exist_ok=True)
        rows = list(zip(*self.columns.values(), strict=True))
        for name, part in (("train", rows[: self.train_rows]), ("test", rows[self.train_rows :])):
            with (folder / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([list(self.columns), *part])
        files = [f"data.path={folder}/train.csv", f"data.eval_path={folder}/test.csv"]
        return ["data=table", "data.label=label", *files, f"data.cache_dir={folder}/cache"]


def _read(path: Path) -> np.ndarray:
    """[rows, columns] of text."""
    with gzip.open(path, "rt") as file:
        return np.array([row for row in csv.reader(file, skipinitialspace=True) if row], object)


def movietweetings(root: Path) -> DataSet:
    cells = _read(root / "movietweetings/ratings.csv.gz")
    columns = dict(zip(cells[0], cells[1:].T, strict=True))
    return DataSet(
        columns, 90_000, numeric=("year",), multi_valued=("genres",), unused=("timestamp",)
    )


def adult(root: Path) -> DataSet:
    train, test = (_read(root / f"adult/adult.{part}.gz") for part in ("train", "test"))
    cells = np.concatenate([train, test])
    columns = {f"c{index}": cells[:, index] for index in range(14)}
    columns["label"] = np.array([int(cell.startswith(">")) for cell in cells[:, 14]])
    return DataSet(columns, len(train), numeric=tuple(f"c{n}" for n in (0, 2, 4, 10, 11, 12)))


def census(root: Path) -> DataSet:
    cells = _read(root / "census-income/census-income.test.gz")
    columns = {f"c{index}": cells[:, index] for index in range(41) if index != 24}
    columns["label"] = np.array([int("+" in cell) for cell in cells[:, 41]])
    return DataSet(columns, 80_000, numeric=tuple(f"c{n}" for n in (0, 5, 16, 17, 18, 30, 39)))


def planted(root: Path, rows: int = 300_000, users: int = 2000, items: int = 1500) -> DataSet:
    """Dense ratings. Users and items have biases and tastes, which their attributes partly set."""
    rng = np.random.default_rng(0)
    rank = 6
    age, job, sex = (rng.integers(count, size=users) for count in (7, 20, 2))
    genres = [rng.choice(18, rng.integers(1, 4), replace=False) for _ in range(items)]
    year = 2000 - rng.geometric(0.08, items)
    tastes = rng.normal(size=(users, rank))
    for attribute in (age, job, sex):
        tastes += 0.5 * rng.normal(size=(attribute.max() + 1, rank))[attribute]
    genre_traits = rng.normal(size=(18, rank))
    traits = rng.normal(size=(items, rank)) + [genre_traits[each].mean(0) for each in genres]
    activity, popularity = (rng.lognormal(size=count) for count in (users, items))
    user = rng.choice(users, rows, p=activity / activity.sum())
    item = rng.choice(items, rows, p=popularity / popularity.sum())
    logits = rng.normal(size=users)[user] + 1.3 * rng.normal(size=items)[item]
    logits += 0.35 * (tastes[user] * traits[item]).sum(1)
    logits += 0.01 * (age[user] - 3) * (1988 - year[item])
    columns = {
        "label": (rng.logistic(size=rows) < logits).astype(int),
        "user_id": user,
        "item_id": item,
        "age": np.array([1, 18, 25, 35, 45, 50, 56])[age[user]],
        "job": job[user],
        "sex": np.array(["F", "M"])[sex[user]],
        "genres": np.array(["|".join(f"g{genre}" for genre in each) for each in genres])[item],
        "year": year[item],
    }
    return DataSet(columns, rows * 9 // 10, numeric=("year",), multi_valued=("genres",))


def rare_codes(root: Path, rows: int = 30_000) -> DataSet:
    """MovieTweetings as integer codes under names that say nothing. A rating up to 4 is a 1."""
    source = movietweetings(root).columns
    lines = (root / "movietweetings/ratings.dat").read_text().splitlines()
    ratings = {}
    for user, movie, rating, _ in (line.split("::") for line in lines):
        ratings[user, movie] = int(rating)
    rng = np.random.default_rng(0)
    chosen = rng.permutation(rows)
    pairs = zip(source["user_id"][chosen], source["movie_id"][chosen], strict=True)
    columns = {"label": np.array([int(ratings[pair] <= 4) for pair in pairs])}
    for name, column in zip("ABCD", ("user_id", "movie_id", "genres", "year"), strict=True):
        distinct, indices = np.unique(source[column][chosen], return_inverse=True)
        columns[name] = rng.choice(300_000, len(distinct), replace=False)[indices]
    return DataSet(columns, rows * 4 // 5, metric="loss")


DATA_SETS = {make.__name__: make for make in (movietweetings, adult, census, planted, rare_codes)}
