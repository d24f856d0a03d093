"""One trial: train on the split's training rows, and score on its validation rows."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from shardwright.conf.compose import load_config
from shardwright.conf.own_yaml import OwnYaml
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer, total_steps
from shardwright.trainer.checkpoint.warm_start import warm_start
from shardwright.trainer.tasks.search_space import Space
from shardwright.trainer.tuning import sampling
from shardwright.trainer.tuning.journal import Trial
from shardwright.trainer.tuning.split import AnySplit

_CHECKS = (1 / 3, 2 / 3)  # the shares of its steps after which a trial may be pruned
_STEPS_BETWEEN_POLLS = 16
_SECONDS_TO_KNOW_THE_PACE = 2


class Deadlines(NamedTuple):
    """As `time.time` gives them."""

    search: float = math.inf  # leaves time for the final run of the best trial so far
    final_run: float = math.inf


@dataclass(frozen=True)
class Setup:
    """What all trials of a search share."""

    overrides: list[str]  # the user's
    own: OwnYaml
    space: Space
    split: AnySplit
    seed: int
    memory_share: int | None = None  # the bytes of one trial, where several run side by side

    def config(self, overrides: Sequence[str]) -> Config:
        return load_config([*self.overrides, *overrides], self.own)


def run_trial(
    setup: Setup,
    number: int,
    history: Sequence[Trial],
    deadlines: Deadlines,
    comm: Communicator,
    interrupted: Callable[[], bool] = lambda: False,
) -> Trial:
    """Collective. Settings that diverge, or do not fit, make a failed trial and no error."""
    point = sampling.propose(setup.space, setup.seed, number, history)
    if point is None:
        return Trial(number, {}, [], "repeated")
    space = setup.space
    trial = Trial(number, point, space.overrides(point), "failed")
    trial = replace(trial, metric=space.metric, higher_is_better=space.higher_is_better)
    try:
        return _train(setup, trial, history, deadlines, comm, interrupted)
    except ShardwrightError as error:
        return replace(trial, error=str(error))
    finally:
        gc.collect()  # the model's cycles would keep its tables beside the next one's


def _train(
    setup: Setup,
    trial: Trial,
    history: Sequence[Trial],
    deadlines: Deadlines,
    comm: Communicator,
    interrupted: Callable[[], bool],
) -> Trial:
    config, spec = setup.split.load(setup.config(trial.overrides))
    if setup.memory_share and not config.cluster.memory_per_rank:
        cluster = replace(config.cluster, memory_per_rank=(setup.memory_share,))
        config = replace(config, cluster=cluster)
    started = time.time()
    trainer, _ = build_trainer(config, comm, spec)
    warm_start(config.checkpoint, trainer.model, comm)
    steps = total_steps(config, trainer.sampler)
    checks = {math.ceil(share * steps) for share in _CHECKS} - {steps}
    growth = setup.split.growth
    evaluate = partial(trainer.evaluate, "eval" if spec.validation_rows is None else "validation")
    curve: list[float] = []
    first_step_time = time.time()
    for step in range(1, steps + 1):
        trainer.queue_step(step)
        if step % _STEPS_BETWEEN_POLLS and step not in checks and step < steps:
            continue
        trainer.read_losses()
        now = time.time()
        trial = replace(trial, seconds=now - started, curve=curve)
        late = now > deadlines.search
        if now - first_step_time > _SECONDS_TO_KNOW_THE_PACE:
            end = now + (now - first_step_time) * (steps - step) / step
            late = end > deadlines.search or end + growth * (end - started) > deadlines.final_run
        if comm.on_any_rank([late or interrupted()])[0]:
            return replace(trial, state="out of time")
        if step in checks:
            curve.append(trial.cost(evaluate()))
            if sampling.should_prune(setup.space, history, curve):
                return replace(trial, state="pruned")
    scores = {name: score for name, score in evaluate().items() if isinstance(score, float)}
    if trial.metric not in scores:
        raise ShardwrightError(
            f"the task's evaluation gives no `{trial.metric}`, by which trials are compared"
        )
    return replace(trial, state="complete", seconds=time.time() - started, scores=scores)
