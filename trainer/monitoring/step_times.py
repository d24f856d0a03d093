"""The measured time of a step, by part, beside the plan's prediction. This needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.planner.cost.parts import PART_NAMES
from shardwright.planner.plan import Plan
from shardwright.units import format_milliseconds

_TOTAL = "step"
# Parts that a clock cannot tell apart, and the name of their sum.
_EXCHANGE = dict.fromkeys(("exchange_in_hosts", "exchange_between_hosts"), "exchange")
_DENSE = dict.fromkeys(("dense_compute", "dense_sync"), "dense_compute_and_sync")


@dataclass(frozen=True)
class StepTimes:
    """Seconds in the mean step of `rank`, by part. `step` is their sum."""

    rank: int
    steps: int
    measured: dict[str, float]
    predicted: dict[str, float]

    def rows(self) -> list[tuple[str, str, str, str]]:
        """Each part's name, its two times, and the prediction's error."""
        rows = []
        for part, measured in self.measured.items():
            predicted = self.predicted.get(part, 0)
            error = f"{predicted / measured - 1:+.0%}" if measured else ""
            times = format_milliseconds(measured), format_milliseconds(predicted)
            rows.append((PART_NAMES.get(part, part), *times, error))
        return rows

    def describe(self) -> list[str]:
        (_, measured, predicted, error), *parts = self.rows()
        lines = [f"A step of rank {self.rank} took {measured}, predicted {predicted} ({error})"]
        lines += [f"  {name}: {took}, predicted {expected}" for name, took, expected, _ in parts]
        return lines


def step_times(
    plan: Plan, seconds: Mapping[str, float], steps: int, *, syncs_in_backward: bool
) -> StepTimes:
    """`seconds` are those of the plan's slowest rank over `steps` steps.

    An accelerator runs behind the host's clock, so only its whole step is compared.
    """
    joined = _EXCHANGE | (_DENSE if syncs_in_backward else {})
    predicted = _by_part(plan.slowest.step_items, joined)
    measured = _by_part({part: total / steps for part, total in seconds.items()}, joined)
    parts = (
        [_TOTAL] if plan.accelerated else [p for p in predicted if predicted[p] or measured.get(p)]
    )
    return StepTimes(
        plan.slowest.rank,
        steps,
        measured={part: measured.get(part, 0) for part in parts},
        predicted={part: predicted[part] for part in parts},
    )


def _by_part(seconds: Mapping[str, float], joined: Mapping[str, str]) -> dict[str, float]:
    sums = {_TOTAL: sum(seconds.values())}
    for part, time in seconds.items():
        name = joined.get(part, part)
        sums[name] = sums.get(name, 0) + time
    return sums
