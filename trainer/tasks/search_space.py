"""What `tune` varies for a task, where it starts, and how a point becomes overrides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.conf.schema import Config
from shardwright.trainer.tasks.spec import TaskSpec

Point = dict[str, int | float | str]  # a value for each dimension of the search
LoadSpec = Callable[[Config], TaskSpec]

# A space's rates are for Adagrad on the tables and Adam on the rest. Others multiply them.
_TABLE_RATE_UNITS = {"sgd": 100.0, "adam": 0.03, "lamb": 0.1}
_DENSE_RATE_UNITS = {"sgd": 30.0, "adagrad": 5.0, "lamb": 3.0}


@dataclass(frozen=True)
class Space:
    dimensions: dict[str, tuple[int | float | str, ...]]
    starts: list[Point]
    units: dict[str, float]  # what a dimension's value is multiplied by
    decayed_tables: dict[str, list[str]]  # of each dimension that is some tables' weight decay
    constants: dict[str, int | str]  # that every trial sets
    metric: str = "loss"  # the score by which trials are compared
    higher_is_better: bool = False
    budget: tuple[int, float] | None = None  # the default trials and seconds, if not the usual

    def overrides(self, point: Point) -> list[str]:
        settings: dict[str, Any] = {}
        for name in self.dimensions:
            value = point[name]
            if name in self.units:
                value = f"{float(value) * self.units[name]:.2g}"
            if name not in self.decayed_tables:
                settings[name] = value
            elif point[name]:  # without a decay, a table takes the fused kernel
                for table in self.decayed_tables[name]:
                    settings[f"+optim.per_table.{table}.weight_decay"] = value
        return [f"{key}={value}" for key, value in (self.constants | settings).items()]


def without(by_key: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in by_key.items() if key not in keys}


def distinct_starts(points: Iterable[Point], held: set[str]) -> list[Point]:
    """The points without the `held` keys, and without those that are then alike."""
    starts: list[Point] = []
    for point in points:
        if without(point, held) not in starts:
            starts.append(without(point, held))
    return starts


def rate_units(config: Config) -> dict[str, float]:
    return {
        "optim.tables.lr": _TABLE_RATE_UNITS.get(config.optim.tables.name, 1.0),
        "optim.dense.lr": _DENSE_RATE_UNITS.get(config.optim.dense.name, 1.0),
    }
