"""The order of a search's trials, its budget, and the line that each trial prints."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from datetime import timedelta

from shardwright.conf.schema import Tune
from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.tuning.journal import Journal, Trial, ranked, trials_shown
from shardwright.trainer.tuning.trial import Deadlines, Setup
from shardwright.trainer.tuning.workers import Workers

_DEFAULT_TRIALS = 60
_MOST_TRIALS = 1000
_LEAST_SECONDS = 115
_SECONDS_PER_ROW = 14 * 60 / 10**6
_FINAL_RUN_MARGIN = 1.25  # over the time that its trial predicts, for saving and for chance


@dataclass(frozen=True)
class Budget:
    trials: int
    seconds: float  # of the whole command, over all its starts

    @classmethod
    def of(cls, tune: Tune, rows: int, default: tuple[int, float] | None) -> "Budget":
        """A limit that is given lifts the other's default."""
        if tune.trials is None and tune.minutes is None:
            usual = _DEFAULT_TRIALS, max(_LEAST_SECONDS, rows * _SECONDS_PER_ROW)
            return cls(*(default or usual))
        return cls(tune.trials or _MOST_TRIALS, 60 * (tune.minutes or math.inf))


@dataclass
class Search:
    """Every method is collective."""

    setup: Setup
    budget: Budget
    journal: Journal
    comm: Communicator
    started: float  # when the budget would have begun, had the search never been stopped
    preparing_seconds: float  # what the final run may need before it trains
    interrupted: Callable[[], bool]
    record: Callable[[str], None]  # saves the journal, and prints the line

    def run(self, workers: Workers) -> Trial | None:
        """The winner, or None if a signal has stopped the search."""
        done = {trial.number for trial in self.journal.trials}
        waiting = [number for number in range(self.budget.trials) if number not in done]
        running: set[Future[Trial]] = set()
        try:
            while waiting or running:
                late, stopped = self.comm.on_any_rank([self._too_late(), self.interrupted()])
                if stopped:
                    return None
                if late or any(trial.state == "repeated" for trial in self.journal.trials):
                    waiting = []
                while waiting and len(running) < workers.count:
                    history = self._history(waiting[0])
                    if history is None:
                        break
                    running.add(workers.start(waiting.pop(0), history, self._deadlines()))
                finished, running = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
                if self.comm.on_any_rank([self.interrupted()])[0]:  # it may have cut a trial short
                    return None
                for future in finished:
                    self._add(future.result())
                if running and time.time() > self._deadlines().search:
                    break  # these began when a later deadline held, or none
        except BrokenProcessPool:
            raise ShardwrightError(
                "a trial's process was killed, perhaps for lack of memory. The same command "
                "resumes if its run_dir is this search's folder, and with "
                "cluster.threads_per_rank=1 it runs one trial at a time."
            ) from None
        return self._best(self.journal.trials)

    def _history(self, number: int) -> list[Trial] | None:
        """The trials that trial `number` is shown, or None if some of them have not ended."""
        starts = len(self.setup.space.starts)
        if number < starts:
            return []
        count = trials_shown(number, starts)
        history = [trial for trial in self.journal.trials if trial.number < count]
        if len(history) < count:
            return None
        self._best(history)
        return history

    def _best(self, trials: list[Trial]) -> Trial:
        """It raises if no trial is complete, since the user's own settings are then at fault."""
        if complete := ranked(trials):
            return complete[0]
        errors = [trial.error for trial in trials if trial.error]
        self.journal.trials = []  # the cause may be gone when the command is run again
        self.record("")
        raise ShardwrightError(f"every trial has failed. The first: {errors[0]}")

    def _deadlines(self) -> Deadlines:
        """There are none until a trial is complete, since the search must have a winner."""
        complete = ranked(self.journal.trials)
        if not complete:
            return Deadlines()
        growth = self.setup.split.growth
        end = self.started + self.budget.seconds - self.preparing_seconds
        return Deadlines(end - _FINAL_RUN_MARGIN * growth * complete[0].seconds, end)

    def _too_late(self) -> bool:
        """Whether even the quickest trial so far would not end in time."""
        quickest = min((trial.seconds for trial in ranked(self.journal.trials)), default=0)
        return time.time() + quickest > self._deadlines().search

    def _add(self, trial: Trial) -> None:
        journal = self.journal
        journal.trials = sorted([*journal.trials, trial], key=lambda trial: trial.number)
        journal.seconds = time.time() - self.started
        if trial.state != "repeated":
            self.record(self._line(trial))
        elif sum(each.state == "repeated" for each in journal.trials) == 1:
            self.record("No setting is left to try.")

    def _line(self, trial: Trial) -> str:
        total = f"/{self.budget.trials}" if self.budget.trials != _MOST_TRIALS else ""
        outcome: str = trial.state
        if trial.state == "complete":
            outcome = describe_trial(trial)
        elif trial.error:
            outcome = f"failed: {trial.error.partition('. ')[0]}"
        complete = ranked(self.journal.trials)
        best = ""
        if complete and complete[0] is trial:
            best = "  the best so far"
        elif complete:
            best = f"  best {complete[0].scores[trial.metric]:.4f}"
        spent = timedelta(seconds=round(self.journal.seconds))
        return f"{spent}  trial {trial.number + 1}{total}  {outcome}{best}"


def describe_trial(trial: Trial) -> str:
    """As in `loss 0.4512, AUC 0.7803`."""
    auc = f", AUC {trial.scores['auc']:.4f}" if "auc" in trial.scores else ""
    return f"{trial.metric} {trial.scores[trial.metric]:.4f}{auc}"
