"""A whole training run: start or resume, step, evaluate, save, and stop when told to."""

import gc
import signal
import time
from pathlib import Path
from typing import Any

import psutil

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer import torchrec_limits
from shardwright.trainer.build import build_trainer, total_steps
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.checkpoint.manager import Checkpoints, TrainState
from shardwright.trainer.checkpoint.warm_start import warm_start
from shardwright.trainer.monitoring.reporter import Reporter, Silent
from shardwright.trainer.monitoring.run_folder import RunFolder
from shardwright.trainer.monitoring.table_usage import Usage
from shardwright.trainer.runtime.process import keep_freed_memory, peak_rss_bytes
from shardwright.trainer.tasks.protocol import Scores
from shardwright.trainer.tasks.spec import TaskSpec

_UNTRACED_STEPS = 3  # the first ones allocate, and are not typical


class Run:
    """Every method is collective."""

    def __init__(self, config: Config, comm: Communicator) -> None:
        if config.planner.batch_per_rank:
            raise ShardwrightError(
                "planner.batch_per_rank is for the dry run: set train.batch_size"
            )
        config = torchrec_limits.without_checkpoints(config)
        self._config, self._comm, self._signal = config, comm, 0
        spec = load_task_spec(config)
        if config.train.target is not None and not spec.eval_rows:
            raise ShardwrightError("train.target needs rows to evaluate on: see data.eval_fraction")
        folder = RunFolder(config.run_dir) if comm.rank == 0 else None  # before memory is taken
        try:
            self._prepare(spec, folder)
        except BaseException:
            if folder:
                folder.unlock()
            raise

    def _prepare(self, spec: TaskSpec, folder: RunFolder | None) -> None:
        config, comm = self._config, self._comm
        self._trainer, self._plan = build_trainer(config, comm, spec)
        path = Path(comm.all_gather_json(folder and str(folder.path))[0])
        self._steps = total_steps(config, self._trainer.sampler)
        self._checkpoints = Checkpoints(config, path, self._trainer, spec)
        resumed = self._checkpoints.resume()
        if resumed is None:
            warm_start(config.checkpoint, self._trainer.model, comm)
        self._at = resumed or TrainState()
        self._trace = path / f"trace_{comm.rank}.json"
        self._usage = Usage(self._trainer.model, comm)
        facts = self._plan, spec.train_rows, self._steps, resumed.step if resumed else None
        self._reporter = Reporter(config, folder, *facts) if folder else Silent()

    def train(self) -> int:
        """Returns the exit status: 0, or 128 plus the signal that stopped it."""
        at, scores, settings = self._at, None, self._config.checkpoint
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_signal)
        keep_freed_memory()
        gc.freeze()  # a full collection would walk all of torch, while the other ranks wait
        with self._reporter:
            if settings.initial and not at.step:
                self._checkpoints.save(at)
            began, stopped_by = time.perf_counter() - at.seconds, 0
            first = at.step
            while not (self._done or stopped_by):
                self._trace_if_due(at.step - first)
                scores = self._step(began)
                stopped_by, writing = self._poll_signals()
                due = self._done or stopped_by or at.step % settings.every_steps == 0
                with self._trainer.phases("checkpoint"):
                    if due or at.best_step == at.step:
                        self._checkpoints.save(at)
                    elif not writing:
                        self._checkpoints.finish()
            self._checkpoints.finish()
            self._trainer.phases.end_trace(self._trace)
            if not self._done:
                saved = (
                    "Saved: the same command goes on from here"
                    if settings.keep
                    else "Nothing is saved"
                )
                self._reporter.say(f"Stopped at step {at.step:,}. {saved}.")
                return 128 + stopped_by
            self._reporter.finish(self._summary(scores))
        return 0

    @property
    def _done(self) -> bool:
        return self._at.step >= self._steps or self._at.reached_seconds is not None

    def _step(self, began: float) -> Scores | None:
        at, trainer, train = self._at, self._trainer, self._config.train
        started = time.perf_counter()
        if at.step == self._steps * 9 // 10:
            self._usage.start_last_tenth()
        loss, samples = trainer.step(at.step + 1)
        took = time.perf_counter() - started
        at.step, at.samples, at.train_seconds = (
            at.step + 1,
            at.samples + samples,
            at.train_seconds + took,
        )
        self._reporter.step(at.step, loss, samples, took)
        every = train.eval_every or (
            self._steps if train.target is None else max(1, self._steps // 20)
        )
        scores = (
            trainer.evaluate()
            if trainer.eval_rows and (at.step % every == 0 or self._done)
            else None
        )
        at.seconds = time.perf_counter() - began
        if scores and isinstance(score := scores[trainer.task.target_metric], float):
            if at.best_score is None or score > at.best_score:
                at.best_step, at.best_score = at.step, score
            if train.target is not None and score >= train.target:
                at.reached_seconds = at.seconds
        if scores or self._done or at.step % train.log_every == 0:
            self._reporter.log(at.step, loss, scores, self._rank_statuses())
        return scores

    def _trace_if_due(self, done: int) -> None:
        if steps := self._config.watch.trace_steps:
            if done == min(_UNTRACED_STEPS, self._steps - 1):
                self._trainer.phases.start_trace()
            elif done == _UNTRACED_STEPS + steps:
                self._trainer.phases.end_trace(self._trace)

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number

    def _poll_signals(self) -> tuple[int, bool]:
        """The signal that any rank has had, and whether any is still writing a checkpoint."""
        own = [
            self._signal == signal.SIGTERM,
            self._signal == signal.SIGINT,
            self._checkpoints.busy,
        ]
        everyones = self._comm.all_to_all_ints([own] * self._comm.size)
        ended, interrupted, writing = map(any, zip(*everyones, strict=True))
        return signal.SIGTERM if ended else signal.SIGINT if interrupted else 0, bool(writing)

    def _rank_statuses(self) -> list[Any]:
        if self._config.watch.port is None:
            return []
        memory = psutil.Process().memory_info().rss
        return self._comm.all_gather_json(
            {"rss_bytes": memory, "phase_seconds": self._trainer.phases.seconds}
        )

    def _summary(self, scores: Scores | None) -> dict[str, Any]:
        at, target = self._at, self._config.train.target
        if scores is None and self._trainer.eval_rows:  # the run had ended before it was resumed
            scores = self._trainer.evaluate()
        summary = {
            "steps": at.step,
            "samples_per_second": at.samples / at.train_seconds,
            "peak_rss_bytes": self._comm.all_gather_json(peak_rss_bytes()),
            "estimated_peak_bytes": [rank.peak_bytes for rank in self._plan.ranks],
            "eval": scores or {"rows": 0, "loss": None, "auc": None},
            "best_step": at.best_step,
        }
        if usage := self._usage.summary(self._plan):
            summary["tables"] = usage
        if target is not None:
            metric = self._trainer.task.target_metric
            summary["target"] = {
                "metric": metric,
                "value": target,
                "seconds_to_reach": at.reached_seconds,
            }
        return summary


def train(config: Config, comm: Communicator) -> int:
    return Run(config, comm).train()
