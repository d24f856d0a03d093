"""One optimizer step, and one evaluation, for any task."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.conf.schema import Train
from shardwright.errors import ShardwrightError
from shardwright.sharding.api.clip import clip_grad_norm_
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.trainer.data.sampler import Sampler, part
from shardwright.trainer.loader import Loader, StepBatches
from shardwright.trainer.monitoring.phase_timer import PhaseTimer
from shardwright.trainer.optim import Scheduler
from shardwright.trainer.runtime import devices
from shardwright.trainer.runtime.dense_sync import DenseGradSync
from shardwright.trainer.runtime.precision import DTYPES, computing_in
from shardwright.trainer.runtime.streams import OneStream
from shardwright.trainer.tasks.protocol import Scores, Task, tensors_of

Split = Literal["train", "eval", "validation"]  # eval: the held-out rows


@dataclass
class Trainer:
    """A sharded model with its optimizer and data. Every method is collective."""

    config: Train
    task: Task[Any]
    model: nn.Module
    dense_sync: DenseGradSync
    optimizer: CombinedOptimizer
    scheduler: Scheduler
    scaler: torch.amp.GradScaler
    sampler: Sampler
    eval_rows: int
    comm: Communicator
    loader: Loader
    streams: OneStream
    validation_rows: int | None = None  # see `TaskSpec`
    prefetches: bool = False
    phases: PhaseTimer = field(default_factory=PhaseTimer)
    # The latest step's batches. A prefetch counts for a later call with the same tensors.
    _batches: dict[int, StepBatches] = field(default_factory=dict)
    # The steps whose losses have not been read, and this rank's loss in each of their passes.
    _unread_steps: list[int] = field(default_factory=list)
    _unread_losses: list[Tensor] = field(default_factory=list)

    def step(self, step: int) -> tuple[float, int]:
        """Take step `step` and wait for its loss. Returns that and its samples, over all ranks."""
        samples = self.queue_step(step)
        return self.read_losses()[-1], samples

    def queue_step(self, step: int) -> int:
        """Give the device step `step`, counted from 1. Returns its samples, over all ranks.

        The loss stays on the device, so `read_losses` must come before the weights are trusted.
        """
        with self.phases.new_step():
            return self._take_step(step)

    def _take_step(self, step: int) -> int:
        comm = self.comm
        with self.phases("data"):
            batches, samples = self.batches(step)
            counts = self.task.counts(batches, samples)
        # Dropout differs by rank, and a step draws the same whatever came before it.
        devices.seed(comm, self.sampler.seed, step, comm.rank)
        losses = []
        for index, batch in enumerate(batches, 1):
            self.streams.begin_pass(tensors_of(batch))
            with self.dense_sync.during(last=index == len(batches)):
                loss_sums = self._forward(batch)
                if self.prefetches:
                    self._prefetch_next(step, remaining=batches[index:])
                losses.append(self._backward(loss_sums, counts).detach())
        with self.phases("reduction"):
            self.dense_sync.finish()
        with self.phases("optimizer"):
            self._update()
        self._unread_steps.append(step)
        self._unread_losses += losses
        return samples

    def read_losses(self) -> list[float]:
        """The loss over all ranks of each step since the last call, in one read from the device.

        It raises on all ranks if one is not finite.
        """
        steps = self._unread_steps
        with self.phases.within_step():
            by_pass = torch.stack(self._unread_losses).view(len(steps), -1).tolist()
            self._unread_steps = []
            self._unread_losses = []
            sums = self.comm.all_reduce_floats([sum(passes) for passes in by_pass])
        for step, loss in zip(steps, sums, strict=True):
            check_finite(loss, f"at step {step}")
        return [loss / self.comm.size for loss in sums]

    def batches(self, step: int) -> StepBatches:
        """This rank's batch for each pass of the step, and the samples of all ranks."""
        if step not in self._batches:
            self._batches = {}  # freed before the next are made
            with self.streams.copying():
                self._batches = {step: self.loader.training_batches(self.sampler, step)}
        return self._batches[step]

    def _forward(self, batch: Any) -> Sequence[Tensor]:
        """Each term of the loss, summed over the batch: scalars."""
        with self.phases("forward"), computing_in(DTYPES[self.config.precision], self.comm.device):
            return self.task.loss_sums(self.dense_sync.model, batch)

    def _prefetch_next(self, step: int, remaining: list[Any]) -> None:
        """Start the lookups of the next pass: of this step, or else of the next one."""
        with self.phases("data"):
            if not remaining:
                remaining, _ = self.batches(step + 1)
            with self.streams.prefetching(tensors_of(remaining[0])):
                self.task.prefetch(self.model, remaining[0])

    def _backward(self, loss_sums: Sequence[Tensor], counts: Sequence[float]) -> Tensor:
        """Backpropagate the batch's share of the loss times the world size, and return that scalar.

        Gradients are averaged over ranks, whereas the loss is the sum of the ranks' shares.
        """
        terms = (
            loss_sum * (self.comm.size / count)
            for loss_sum, count in zip(loss_sums, counts, strict=True)
        )
        loss: Tensor = functools.reduce(torch.add, terms)
        with self.phases("backward"):
            self.scaler.scale(loss).backward()
        return loss

    def _update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        if self.config.clip_norm is not None:
            clip_grad_norm_(self.model, self.config.clip_norm)
        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:  # skip the scaler and CombinedOptimizer: each costs a small model a percent
            for optimizer in self.optimizer.optimizers:
                optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    @contextmanager
    def scoring(self, split: Split = "eval") -> Iterator[Iterator[Any]]:
        """This rank's batches of the rows of `split`, with the model in eval mode."""
        comm = self.comm
        train_rows = self.sampler.rows  # the held-out rows follow them, and may be all there is
        first, stop = train_rows, train_rows + self.eval_rows
        if split == "validation":
            first, stop = stop, stop + (self.validation_rows or 0)
        elif split == "train":
            first, stop = 0, train_rows
        batch_size = min(self.config.batch_size, train_rows or stop)
        pass_size = math.ceil(batch_size / self.config.accumulation_steps)
        row_sets = (
            part(np.arange(start, min(start + pass_size, stop)), comm.rank, comm.size)
            for start in range(first, stop, pass_size)
        )
        self.model.eval()
        with torch.no_grad(), computing_in(DTYPES[self.config.precision], comm.device):
            yield self.loader.evaluation_batches(row_sets)
        self.model.train()

    def evaluate(self, split: Split = "eval") -> Scores:
        """Score each row of `split` once. Training rows need a task that is `Predicting`."""
        with self.phases("evaluation"), self.scoring(split) as batches:
            scores = self.task.evaluate(self.model, batches)
        check_finite(float(scores["loss"] or 0), "in evaluation")
        return scores


def check_finite(loss: float, when: str) -> None:
    if not math.isfinite(loss):
        raise ShardwrightError(
            f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} {when}: training diverged. "
            "Lower optim.dense.lr or optim.tables.lr, or set optim.schedule.warmup_steps."
        )
