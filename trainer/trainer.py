"""One optimizer step, and one evaluation, for any task."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.conf.schema import Train
from shardwright.errors import ShardwrightError
from shardwright.sharding.api.clip import clip_grad_norm_
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.trainer.data.sampler import Sampler, part
from shardwright.trainer.monitoring.phase_timer import PhaseTimer
from shardwright.trainer.optim import Scheduler
from shardwright.trainer.runtime import devices
from shardwright.trainer.runtime.dense_sync import DenseGradSync
from shardwright.trainer.runtime.precision import DTYPES, computing_in
from shardwright.trainer.tasks.protocol import Scores, Task

_ROWS_AT_ONCE = 1024  # a rank builds the batches of as many steps as fit in this many rows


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
    prefetches: bool = False
    # What `batches` has built ahead, by step.
    _built: dict[int, tuple[list[Any], int]] = field(default_factory=dict)
    phases: PhaseTimer = field(default_factory=PhaseTimer)

    def step(self, step: int) -> tuple[float, int]:
        """Take step `step`, counted from 1. Returns its loss and its samples, over all ranks."""
        comm = self.comm
        with self.phases("data"):
            batches, samples = self.batches(step)
            counts = self.task.counts(batches, samples)
        # Dropout differs by rank, and a step draws the same whatever came before it.
        devices.seed(comm, self.sampler.seed, step, comm.rank)
        local_loss = 0.0
        for index, batch in enumerate(batches, 1):
            with self.dense_sync.during(last=index == len(batches)):
                loss_sums = self._forward(batch)
                if self.prefetches:
                    self._prefetch_next(step, remaining=batches[index:])
                batch_loss = self._backward(loss_sums, counts)
            local_loss += batch_loss.item()
        with self.phases("reduction"):
            self.dense_sync.finish()
            loss = comm.all_reduce_float(local_loss) / comm.size
        check_finite(loss, f"at step {step}")
        with self.phases("optimizer"):
            self._update()
        return loss, samples

    def batches(self, step: int) -> tuple[list[Any], int]:
        """This rank's batch for each pass of the step, and the samples of all ranks."""
        if step not in self._built:
            self._build_batches(step)
        return self._built[step]

    def _build_batches(self, first_step: int) -> None:
        """Small batches are built for several steps at once, since most of their cost is fixed."""
        comm = self.comm
        passes = self.config.accumulation_steps
        self._built = {}
        step_count = max(1, _ROWS_AT_ONCE * comm.size // self.sampler.batch_size)
        steps = range(first_step, first_step + step_count)
        micro_batches = []
        for step in steps:
            epoch, local_rows = self.sampler.batch(step - 1, comm.rank, comm.size)
            for index in range(passes):
                micro_batches.append((part(local_rows, index, passes), epoch))
        built = iter(self.task.batches(micro_batches))
        for step in steps:
            self._built[step] = list(islice(built, passes)), self.sampler.samples(step - 1)

    def _forward(self, batch: Any) -> Sequence[Tensor]:
        """Each term of the loss, summed over the batch: scalars."""
        with self.phases("forward"), computing_in(DTYPES[self.config.precision], self.comm.device):
            return self.task.loss_sums(self.dense_sync.model, batch)

    def _prefetch_next(self, step: int, remaining: list[Any]) -> None:
        """Start the lookups of the next pass: of this step, or else of the next one."""
        with self.phases("data"):
            if not remaining:
                remaining, _ = self.batches(step + 1)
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
    def scoring(self) -> Iterator[Iterator[Any]]:
        """This rank's batches of the evaluation rows, with the model set up to score them."""
        comm = self.comm
        train_rows = self.sampler.rows  # the evaluation rows follow them, and may be all there is
        stop = train_rows + self.eval_rows
        batch_size = min(self.config.batch_size, train_rows or stop)
        pass_size = math.ceil(batch_size / self.config.accumulation_steps)

        def local_batches() -> Iterator[Any]:
            for start in range(train_rows, stop, pass_size):
                rows = np.arange(start, min(start + pass_size, stop))
                yield self.task.batch(part(rows, comm.rank, comm.size), epoch=0)

        self.model.eval()
        with torch.no_grad(), computing_in(DTYPES[self.config.precision], comm.device):
            yield local_batches()
        self.model.train()

    def evaluate(self) -> Scores:
        """Score each evaluation row once."""
        with self.phases("evaluation"), self.scoring() as batches:
            scores = self.task.evaluate(self.model, batches)
        check_finite(float(scores["loss"] or 0), "in evaluation")
        return scores


def check_finite(loss: float, when: str) -> None:
    if not math.isfinite(loss):
        raise ShardwrightError(
            f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} {when}: training diverged. "
            "Lower optim.dense.lr or optim.tables.lr, or set optim.schedule.warmup_steps."
        )
