"""An evaluation's scores as people read them."""

from collections.abc import Mapping
from typing import Any

# In the order shown. Other scores follow, under their keys.
_TITLES = {
    "loss": "loss",
    "auc": "AUC",
    "group_auc": "group AUC",
    "pr_auc": "PR AUC",
    "normalised_entropy": "normalised entropy",
    "calibration": "calibration",
    "rmse": "RMSE",
    "mae": "MAE",
}


def title_of(key: str) -> str:
    return _TITLES.get(key, key.replace("_", " "))


def numbers_of(scores: Mapping[str, Any]) -> dict[str, float]:
    """The scores that are one number each, in the order in which they are shown."""
    return {key: scores[key] for key in {**_TITLES, **scores} if isinstance(scores.get(key), float)}


def other_keys(scores: Mapping[str, Any]) -> list[str]:
    """The keys of the numbers that are a task's own: BERT's accuracy, or a user's metrics."""
    return [key for key in numbers_of(scores) if key not in _TITLES]


def by_label(scores: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Each label's numbers, if there are several labels. A lone label's are those of `scores`."""
    tasks = scores.get("tasks", {})
    return {name: numbers_of(task) for name, task in tasks.items()} if len(tasks) > 1 else {}


def describe_scores(scores: Mapping[str, Any]) -> str:
    """As in `1,000 rows: loss 0.4512, AUC 0.7803`, and then a line for each of several labels."""
    note = f" ({scores['note']})" if "note" in scores else ""
    lines = [f"{scores['rows']:,} rows: {_listed(numbers_of(scores))}{note}"]
    for name, numbers in by_label(scores).items():
        lines.append(f"  {name}: {_listed(numbers) or 'no row has this label'}")
    return "\n".join(lines)


def _listed(numbers: Mapping[str, float]) -> str:
    return ", ".join(f"{title_of(key)} {value:.4f}" for key, value in numbers.items())
