"""`TableOptimizer`: which rule updates a table, with which settings."""

import math
from typing import Any

from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.specs.job import DENSE_ROWS, Update

_ADAGRAD = {"lr_decay": 0.0, "weight_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False},
    "adagrad": _ADAGRAD,
    "rowwise_adagrad": _ADAGRAD,
    "adam": {
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decoupled_weight_decay": False,
    },
    "lamb": {"betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0},
}
OPTIMIZERS = tuple(_DEFAULTS)


class TableOptimizer:
    """The rule that updates a table, with its settings. Give it to `shard`.

    >>> sw.TableOptimizer("rowwise_adagrad", lr=0.05)
    >>> sw.TableOptimizer("adam", lr=1e-3, betas=(0.9, 0.98), lazy=False)

    It holds settings alone. The optimizer to step comes from `get_fused_optimizers`.

    Args:
        name: `sgd`, `adagrad`, `rowwise_adagrad`, `adam` or `lamb`. Row-wise Adagrad keeps one
            number of state for each row, where Adagrad keeps one for each weight.
        lr: the learning rate.
        lazy: with True a step moves only the rows that were looked up, and with False all rows.
            Adam and LAMB are lazy by default. The others follow `torch.optim`, where weight decay
            and momentum move all rows.
        dense_rows: a table of up to this many rows sums its gradients in a dense buffer, and a
            larger one in a list of the rows touched. This affects speed and memory, not the result.
        **settings: with the names and defaults of `torch.optim`. All rules take `weight_decay`.
            SGD takes `momentum`, `dampening` and `nesterov`. Both Adagrads take `eps`, `lr_decay`
            and `initial_accumulator_value`. Adam and LAMB take `betas` and `eps`, which for LAMB
            is 1e-6 by default. Adam takes `decoupled_weight_decay`, which makes it AdamW.
    """

    def __init__(
        self,
        name: str,
        *,
        lr: float,
        lazy: bool | None = None,
        dense_rows: int = DENSE_ROWS,
        **settings: Any,
    ) -> None:
        if name not in _DEFAULTS:
            raise ShardwrightError(f"unknown table optimizer '{name}'. {suggest(name, _DEFAULTS)}")
        unknown = settings.keys() - _DEFAULTS[name].keys()
        if unknown:
            key = min(unknown)
            raise ShardwrightError(
                f"table optimizer '{name}' has no setting '{key}'. {suggest(key, _DEFAULTS[name])}"
            )
        self.name = name
        self.lazy = name in ("adam", "lamb") if lazy is None else lazy
        self.dense_rows = dense_rows
        self._settings = {"lr": lr, **_DEFAULTS[name], **settings}
        check_settings(name, self._settings)

    def __repr__(self) -> str:
        settings = "".join(f"{key}={value!r}, " for key, value in self._settings.items())
        return f"TableOptimizer({self.name!r}, {settings}lazy={self.lazy})"

    def hyperparameters(self) -> dict[str, Any]:
        """A fresh parameter group, without its parameters."""
        return dict(self._settings)

    def state_names(self) -> tuple[str, ...]:
        if self.name == "sgd":
            return ("momentum_buffer",) if self._settings["momentum"] else ()
        return ("exp_avg", "exp_avg_sq") if "betas" in self._settings else ("sum",)

    def moves_all_rows(self, group: dict[str, Any]) -> bool:
        """Whether, with the group's present settings, a step moves rows that have no gradient."""
        return not self.lazy and bool(
            "betas" in group or group["weight_decay"] or (group.get("momentum"))
        )

    def for_planner(self) -> Update:
        return Update(
            self.name,
            momentum=bool(self._settings.get("momentum")),
            all_rows=self.moves_all_rows(self._settings),
            plain=not self._settings["weight_decay"],
            dense_rows=self.dense_rows,
        )


def check_settings(name: str, settings: dict[str, Any]) -> None:
    """Refuse the values that torch.optim refuses."""
    for key, value in settings.items():
        if key == "betas":
            if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
                raise ShardwrightError(f"{name}: betas must be two numbers in [0, 1), not {value}")
        elif not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ShardwrightError(f"{name}: {key} must be a number, 0 or more, not {value!r}")
    if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
        raise ShardwrightError(f"{name}: nesterov needs a momentum, and no dampening")
