"""The parts of a step's time."""

import operator
from typing import NamedTuple


class StepTime(NamedTuple):
    """Seconds, by what they are spent on."""

    data: float = 0
    lookups: float = 0
    exchange_in_hosts: float = 0
    exchange_between_hosts: float = 0
    dense_compute: float = 0
    dense_sync: float = 0
    updates: float = 0

    @property
    def total(self) -> float:
        return sum(self)

    @property
    def exchange(self) -> float:
        return self.exchange_in_hosts + self.exchange_between_hosts

    def plus(self, other: "StepTime") -> "StepTime":
        return StepTime(*map(operator.add, self, other))

    def times(self, factor: float) -> "StepTime":
        return StepTime(*[seconds * factor for seconds in self])


PART_NAMES = {
    "data": "building batches",
    "lookups": "lookups",
    "exchange_in_hosts": "exchange inside hosts",
    "exchange_between_hosts": "exchange between hosts",
    "exchange": "exchange",
    "dense_compute": "dense compute",
    "dense_sync": "dense sync",
    "dense_compute_and_sync": "dense compute and sync",
    "updates": "updates",
}
