"""A whole training run: start or resume, step, evaluate, save, and stop when told to."""

import gc
import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, counted
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer import torchrec_limits
from shardwright.trainer.build import build_trainer, total_steps
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.checkpoint.earlier_run import describe_start, refuse_writing_to_earlier_run
from shardwright.trainer.checkpoint.manager import Checkpoints
from shardwright.trainer.checkpoint.mirror import Mirror
from shardwright.trainer.checkpoint.saved_runs import describe_best, find_checkpoint
from shardwright.trainer.checkpoint.train_state import TrainState
from shardwright.trainer.checkpoint.warm_start import warm_start
from shardwright.trainer.evaluations import Evaluations, check_stopping_rules
from shardwright.trainer.monitoring.phase_timer import UNTYPICAL_STEPS
from shardwright.trainer.monitoring.pulse import Pulse
from shardwright.trainer.monitoring.reporter import NullReporter, Reporter
from shardwright.trainer.monitoring.run_folder import RunFolder, how_to_go_on
from shardwright.trainer.monitoring.scores import describe_scores
from shardwright.trainer.monitoring.table_usage import Usage
from shardwright.trainer.runtime.process import keep_freed_memory, return_freed_memory
from shardwright.trainer.runtime.signals import STOP_SIGNALS
from shardwright.trainer.summary import summarise
from shardwright.trainer.tasks.protocol import Predicting, Scores
from shardwright.trainer.tasks.spec import TaskSpec

_MOST_UNREAD_STEPS = 100  # on an accelerator, however seldom the run logs


class Run:
    """A training run, built and resumed from its checkpoint if any. Every method is collective."""

    def __init__(self, config: Config, comm: Communicator) -> None:
        if config.planner.batch_per_rank:
            raise ShardwrightError(
                "planner.batch_per_rank is for the dry run: set train.batch_size"
            )
        config = torchrec_limits.without_checkpoints(config)
        self._config = config
        self._comm = comm
        self._run_dir_was_named = bool(config.run_dir)
        self._signal = 0  # the last signal that this rank has had
        self._report_failure: ShardwrightError | None = None  # see `_report`
        self._loss = math.nan  # of the last step whose loss has been read
        self._unread: list[tuple[int, float]] = []  # the samples and seconds of each later step
        self._pulse = Pulse(config.watch.stall_seconds)
        self._folder: RunFolder | None = None  # on rank 0
        self._mirror: Mirror | None = None
        try:
            self._prepare(self._load_spec())
        except BaseException:
            if self._mirror:
                self._mirror.discard_downloads()
            if self._folder:
                self._folder.unlock()
            raise

    def _load_spec(self) -> TaskSpec:
        """A mirror's checkpoint comes first, since it tells how the data is to be read."""
        if url := self._config.checkpoint.mirror:
            refuse_writing_to_earlier_run(self._config)
            self._config = replace(self._config, run_dir=str(self._open_folder()))
            self._mirror = Mirror(url, self._open_folder(), self._comm)
            self._mirror.restore()
        spec = load_task_spec(self._config, with_notes=False)
        self._notes = spec.notes
        self._data_warnings = spec.warnings
        check_stopping_rules(self._config.train, spec)
        return spec

    def _open_folder(self) -> Path:
        """Rank 0 locks it, if it has not yet."""
        with self._comm.raising_on_all_ranks():
            if self._comm.rank == 0 and self._folder is None:
                self._folder = RunFolder(self._config.run_dir)
        return Path(self._comm.broadcast_text(str(self._folder.path) if self._folder else ""))

    def _prepare(self, spec: TaskSpec) -> None:
        """Build the trainer, load its weights and start reporting."""
        config = self._config
        comm = self._comm
        self._run_dir = run_dir = self._open_folder()  # before memory is taken
        folder = self._folder
        assets = folder.hold_assets(spec.assets) if folder and config.checkpoint.keep else []
        if config.train.uses_fsdp(comm.size // config.cluster.replicas):
            return_freed_memory()  # before the dense model is built whole
        self._trainer, self._plan = build_trainer(config, comm, spec)
        self._steps = total_steps(config, self._trainer.sampler)
        self._checkpoints = Checkpoints(config, run_dir, self._trainer, spec, assets, self._mirror)
        resumed = self._checkpoints.resume()
        if self._mirror:
            self._mirror.keep_downloads()
        if resumed is None:
            if earlier := config.checkpoint.continue_from:
                checkpoint = find_checkpoint(earlier, "checkpoint.continue_from")
                self._checkpoints.continue_from(checkpoint)
                self._notes = (*describe_start(earlier, checkpoint), *self._notes)
            warm_start(config.checkpoint, self._trainer.model, comm)
        self._state = resumed or TrainState()
        self._evaluations = Evaluations(self._trainer, self._state, self._steps)
        self._trace_path = run_dir / f"trace_{comm.rank}.json"
        self._usage = Usage(self._trainer.model, comm)
        self._reporter = NullReporter()
        if folder:
            self._reporter = Reporter(
                config,
                folder,
                self._plan,
                self._pulse,
                samples=counted(spec.train_rows, spec.sample_name),
                steps=self._steps,
                resumed_step=resumed.step if resumed else None,
            )

    def train(self) -> int:
        """Returns the exit status: 0, or 128 plus the signal that stopped it."""
        state = self._state
        self._set_up_process()
        with self._reporter:
            for note in self._notes:
                self._reporter.say(note)
            self._checkpoints.warn_if_not_in_background()
            self._score_new_rows()
            if self._config.checkpoint.initial and state.step == 0:
                self._checkpoints.save(state)
            run_started = time.perf_counter() - state.seconds
            first_step = state.step
            scores = None
            stop_signal = 0
            stopping = False
            while not (self._evaluations.run_is_done or stopping):
                self._trace_if_due(state.step - first_step)
                self._step()
                self._pulse.beat()
                scores = self._evaluate_if_due()
                state.seconds = time.perf_counter() - run_started
                if scores:
                    self._evaluations.record(scores)
                self._log_if_due(scores)
                stop_signal, stopping, any_writing = self._poll_signals()
                self._checkpoint_if_due(stopping=stopping, any_writing=any_writing)
            self._pulse.begin_other_work()
            self._checkpoints.finish()
            self._report(self._trainer.phases.end_trace, self._trace_path)
            self._comm.raise_first(self._report_failure)
            if not self._evaluations.run_is_done:
                self._report_stop()
                return 128 + stop_signal
            self._finish(self._final_scores(scores))
        return 0

    def _finish(self, scores: Scores | None) -> None:
        state = self._state
        summary = summarise(self._config, state, self._trainer, self._plan, scores)
        summary["warnings"] = list(self._data_warnings)
        if self._config.train.patience is not None:
            summary["stopped_early"] = (
                self._evaluations.out_of_patience and state.step < self._steps
            )
        if usage := self._usage.summary(self._plan):
            summary["tables"] = usage
        self._checkpoints.download_final(state)
        ships_the_last = self._config.checkpoint.keep and not self._evaluations.validates
        if ships_the_last and state.best_step is not None and state.best_step != state.step:
            self._reporter.say(
                describe_best(state.step, state.best_step, str(self._run_dir), "export", {})
            )
        self._reporter.finish(summary)
        if self._mirror:
            self._mirror.upload_summary()

    def _score_new_rows(self) -> None:
        """Before a run that continues another has taken a step."""
        state = self._state
        is_due = self._config.checkpoint.continue_from and not (state.step or state.scores_before)
        if is_due and isinstance(self._trainer.task, Predicting):
            state.scores_before = self._trainer.evaluate("train")
            self._reporter.say(f"Before training on them, {describe_scores(state.scores_before)}")

    def _set_up_process(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        if not self._config.train.uses_fsdp(self._comm.size // self._config.cluster.replicas):
            keep_freed_memory()
        gc.freeze()  # a full collection would walk all of torch, while the other ranks wait

    def _step(self) -> None:
        """Take the next step, and count it. An accelerator may not have run it yet."""
        state = self._state
        started = time.perf_counter()
        if state.step == self._steps * 9 // 10:
            self._usage.start_last_tenth()
        samples = self._trainer.queue_step(state.step + 1)
        state.step += 1
        state.samples += samples
        self._unread.append((samples, time.perf_counter() - started))
        on_cpu = self._comm.device.type == "cpu"  # where a read waits for nothing
        if on_cpu or len(self._unread) == _MOST_UNREAD_STEPS or self._logs_step:
            self._read_losses()

    def _read_losses(self) -> None:
        """Wait for the steps so far, and report them. It raises if training has diverged.

        So it comes before each evaluation and each save.
        """
        unread = self._unread
        if not unread:
            return
        state = self._state
        started = time.perf_counter()
        losses = self._trainer.read_losses()
        seconds = time.perf_counter() - started + sum(seconds for _, seconds in unread)
        state.train_seconds += seconds
        self._loss = losses[-1]
        self._unread = []
        steps = range(state.step - len(unread) + 1, state.step + 1)
        for step, loss, (samples, _) in zip(steps, losses, unread, strict=True):
            self._report(self._reporter.step, step, loss, samples, seconds / len(unread))

    @property
    def _logs_step(self) -> bool:
        return self._evaluations.run_is_done or self._state.step % self._config.train.log_every == 0

    def _evaluate_if_due(self) -> Scores | None:
        if not self._evaluations.is_due:
            return None
        self._read_losses()
        with self._pulse.other_work():
            return self._trainer.evaluate(self._evaluations.split)

    def _final_scores(self, last: Scores | None) -> Scores | None:
        """Those of the held-out rows, given the evaluation of the last step, if it had one."""
        if not self._trainer.eval_rows:
            return None
        if not self._evaluations.validates:
            return last or self._trainer.evaluate()  # the run may have ended before it was resumed
        step = self._checkpoints.load_best_weights(self._state)
        scores = self._trainer.evaluate()
        self._reporter.say(
            f"Held out, with the weights of step {step:,}, {describe_scores(scores)}"
        )
        return scores

    def _log_if_due(self, scores: Scores | None) -> None:
        if scores or self._logs_step:
            step = self._state.step
            ranks = self._rank_statuses()
            self._report(
                self._reporter.log, step, self._loss, scores, self._evaluations.split, ranks
            )

    def _checkpoint_if_due(self, *, stopping: bool, any_writing: bool) -> None:
        """Start a save if one is due, or else complete the last once no rank is writing it."""
        state = self._state
        state.finished = self._evaluations.run_is_done
        due = state.finished or stopping or state.step % self._config.checkpoint.every_steps == 0
        if due:
            self._read_losses()
        with self._trainer.phases("checkpoint"):
            if due or state.best_step == state.step:
                with self._pulse.other_work():
                    self._checkpoints.save(state)
            elif not any_writing:
                self._checkpoints.advance()

    def _trace_if_due(self, steps_since_start: int) -> None:
        trace_steps = self._config.watch.trace_steps
        if not trace_steps:
            return
        if steps_since_start == min(UNTYPICAL_STEPS, self._steps - 1):
            self._trainer.phases.start_trace()
        elif steps_since_start == UNTYPICAL_STEPS + trace_steps:
            self._report(self._trainer.phases.end_trace, self._trace_path)

    def _report(self, write: Callable[..., None], *arguments: Any) -> None:
        """Write a log or a trace. If that fails, the run saves before it ends with the error."""
        if self._report_failure is None:
            try:
                write(*arguments)
            except ShardwrightError as error:
                self._report_failure = error

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number

    def _poll_signals(self) -> tuple[int, bool, bool]:
        """Over all ranks: the signal or 0, whether to stop, and whether a save is being written."""
        flags = [
            self._signal == signal.SIGTERM,
            self._signal == signal.SIGINT,
            self._report_failure is not None,
            self._checkpoints.busy,
        ]
        terminated, interrupted, failed, writing = self._comm.on_any_rank(flags)
        if terminated:
            return signal.SIGTERM, True, writing
        if interrupted:
            return signal.SIGINT, True, writing
        return 0, failed, writing

    def _rank_statuses(self) -> list[Any]:
        """Each rank's memory and phase times, if there is an endpoint to show them."""
        if self._config.watch.port is None:
            return []
        memory = psutil.Process().memory_info().rss
        return self._comm.all_gather_json(
            {"rss_bytes": memory, "phase_seconds": self._trainer.phases.seconds}
        )

    def _report_stop(self) -> None:
        saved = "Nothing is saved."
        if self._config.checkpoint.keep:
            saved = f"Saved. {how_to_go_on(self._run_dir, was_named=self._run_dir_was_named)}"
        self._reporter.say(f"Stopped at step {self._state.step:,}. {saved}")


def train(config: Config, comm: Communicator) -> int:
    return Run(config, comm).train()
