"""Hydra's sweep grammar: from the overrides of `--multirun` to those of each run."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from shardwright.conf.own_yaml import OwnYaml
from shardwright.errors import ShardwrightError

MAX_RUNS = 1000
_FUNCTIONS = ("choice(", "range(", "glob(", "interval(", "sort(", "shuffle(", "tag(")


class SweepPoint(NamedTuple):
    overrides: list[str]
    swept: list[str]  # those of `overrides` that come from a sweep


def expand(overrides: Sequence[str], own: OwnYaml) -> list[SweepPoint]:
    """Every combination of the swept values. The last override varies fastest."""
    sweeps = [_sweep(override, own) for override in overrides]
    choices = [sweep or [override] for sweep, override in zip(sweeps, overrides, strict=True)]
    if math.prod(map(len, choices)) > MAX_RUNS:
        raise ShardwrightError(
            f"the sweep has more than {MAX_RUNS:,} runs: split it, or use `shardwright tune`"
        )
    return [
        SweepPoint(list(chosen), list(itertools.compress(chosen, sweeps)))
        for chosen in itertools.product(*choices)
    ]


def _sweep(override: str, own: OwnYaml) -> list[str]:
    """An override for each value of a sweep. Empty if `override` is no sweep."""
    key, _, value = override.partition("=")
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException as error:
        if value.startswith(_FUNCTIONS):
            reason = str(error).partition("\n")[0]
            raise ShardwrightError(f"cannot read the sweep {override}: {reason}") from None
        return []  # a plain value that `for_hydra` will quote
    if not parsed.is_sweep_override():
        return []
    if not parsed.is_discrete_sweep() and not isinstance(parsed.value(), Glob):
        raise ShardwrightError(
            f"{override}: an interval cannot be swept. List values, or use range(START,STOP,STEP)."
        )
    pattern = parsed.value()
    if isinstance(pattern, Glob):
        values = pattern.filter(own.options(key.lstrip("+")))
    else:
        values = list(itertools.islice(parsed.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        raise ShardwrightError(f"the sweep {override} has no values")
    return [f"{key}={value}" for value in dict.fromkeys(values)]
