"""Optuna's part: the point of each trial, and whether to prune it.

Each trial gets a new study, filled from the journal. So what it tries depends only on the seed,
its number and the trials that it is shown, and no state of Optuna's is ever stored.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from shardwright.trainer.tasks.search_space import Point, Space
from shardwright.trainer.tuning.journal import Trial, ranked, trials_shown

_ATTEMPTS = 20  # of TPE, to find a point that has not been tried
_PRUNED_PERCENTILE = 75.0  # a trial goes on while it beats the worst quarter of the complete ones
_CHANCES_BY_RANK = (0.7, 0.2, 0.1)  # that a trial varies the best point, the second or the third
_MOST_VARIED = 4  # dimensions
_REACH = 2  # the most places that a value moves among its dimension's


def propose(space: Space, seed: int, number: int, history: Sequence[Trial]) -> Point | None:
    """One of the starting points, or else a variation on a good trial. None if all are tried.

    The trials between `history` and this one may still be running, so their points are worked
    out again.
    """
    starts = len(space.starts)
    if number < starts:
        return space.starts[number]
    points: list[Point | None] = [trial.point for trial in history]
    for each in range(len(history), number + 1):
        shown = history[: trials_shown(each, starts)]
        points.append(_new_point(space, np.random.default_rng([seed, each]), shown, points))
    return points[-1]


def _new_point(
    space: Space, rng: np.random.Generator, history: Sequence[Trial], tried: list[Point | None]
) -> Point | None:
    """A few dozen trials are too few for TPE to model the whole space.

    So it picks a few values near those of a good trial, and the others stay.
    """
    best = ranked(list(history))[: len(_CHANCES_BY_RANK)]
    chances = np.array(_CHANCES_BY_RANK[: len(best)])
    for _ in range(_ATTEMPTS if space.dimensions else 0):
        parent = best[rng.choice(len(best), p=chances / chances.sum())].point
        names = rng.permutation(list(space.dimensions)).tolist()
        varied = names[: rng.integers(2, _MOST_VARIED + 1)]
        near = {name: _places_near(space, name, parent) for name in varied}
        places = _study(space, history, near, int(rng.integers(2**31))).ask(near).params
        point = parent | {name: space.dimensions[name][places[name]] for name in varied}
        if point not in tried:
            return point
    return next((point for point in _outwards(space, best[0].point) if point not in tried), None)


def _outwards(space: Space, centre: Point) -> Iterator[Point]:
    """All points, with each dimension's values in the order of their distance from `centre`."""
    orders = []
    for name, values in space.dimensions.items():
        distances = np.abs(np.arange(len(values)) - values.index(centre[name]))
        orders.append([values[place] for place in distances.argsort(kind="stable")])
    for chosen in itertools.product(*orders):
        yield centre | dict(zip(space.dimensions, chosen, strict=True))


def should_prune(space: Space, history: Sequence[Trial], curve: Sequence[float]) -> bool:
    """Whether a trial is weak, given its cost at each check so far."""
    trial = _study(space, history, {}, seed=0).ask()
    for check, cost in enumerate(curve):
        trial.report(cost, check)
    return bool(trial.should_prune())


def _places_near(space: Space, name: str, point: Point) -> BaseDistribution:
    """Optuna sees a value as its place among the dimension's."""
    values = space.dimensions[name]
    if name == "model":
        return CategoricalDistribution(list(range(len(values))))
    place = values.index(point[name])
    return IntDistribution(max(0, place - _REACH), min(len(values) - 1, place + _REACH))


def _study(
    space: Space, history: Sequence[Trial], distributions: dict[str, BaseDistribution], seed: int
) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=True)
    pruner = optuna.pruners.PercentilePruner(_PRUNED_PERCENTILE, n_startup_trials=4)
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    study.add_trials(_frozen(space, trial, distributions) for trial in history if trial.point)
    return study


def _frozen(space: Space, trial: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """A place outside a distribution counts as its nearest end.

    A trial that did not complete counts as pruned, since TPE would ignore it as a failure.
    """
    places = {}
    for name, distribution in distributions.items():
        places[name] = space.dimensions[name].index(trial.point[name])
        if isinstance(distribution, IntDistribution):
            places[name] = min(max(places[name], distribution.low), distribution.high)
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if trial.state == "complete" else TrialState.PRUNED,
        value=trial.cost() if trial.state == "complete" else None,
        params=places,
        distributions=distributions,
        intermediate_values=dict(enumerate(trial.curve)),
    )
