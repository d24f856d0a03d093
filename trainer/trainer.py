"""One optimizer step, and one evaluation, for any task."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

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

_ROWS_AT_ONCE = 1024


@dataclass
class Trainer:
    """Every method is collective."""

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
    prefetches: bool = False  # some tables lie on disk
    _built: dict[int, tuple[list[Any], int]] = field(default_factory=dict)
    phases: PhaseTimer = field(default_factory=PhaseTimer)

    def step(self, step: int) -> tuple[float, int]:
        """Take step `step`, counted from 1. Returns its loss and its samples, over all ranks."""
        comm, own_loss = self.comm, 0.0
        with self.phases("data"):
            batches, samples = self.batches(step)
            counts = self.task.counts(batches, samples)
        # Dropout differs by rank, and a step draws the same whatever came before it.
        devices.seed(comm, self.sampler.seed, step, comm.rank)
        for index, batch in enumerate(batches, 1):
            with self.dense_sync.during(last=index == len(batches)):
                with (
                    self.phases("forward"),
                    computing_in(DTYPES[self.config.precision], comm.device),
                ):
                    sums = self.task.loss_sums(self.dense_sync.model, batch)
                if self.prefetches:
                    with self.phases("data"):
                        following = batches[index:] or self.batches(step + 1)[0]
                        self.task.prefetch(self.model, following[0])
                # Gradients are averaged over ranks, and the loss is the sum of the ranks' shares.
                terms = (each * (comm.size / n) for each, n in zip(sums, counts, strict=True))
                share = functools.reduce(torch.add, terms)
                with self.phases("backward"):
                    self.scaler.scale(share).backward()
            own_loss += share.item()
        with self.phases("reduction"):
            self.dense_sync.finish()
            loss = comm.all_reduce_float(own_loss) / comm.size
        check_finite(loss, f"at step {step}")
        with self.phases("optimizer"):
            self._update()
        return loss, samples

    def batches(self, step: int) -> tuple[list[Any], int]:
        """This rank's batch for each pass of the step, and the samples of all ranks.

        Small batches are built for several steps at once, since most of their cost is fixed.
        """
        if step not in self._built:
            comm, passes, self._built = self.comm, self.config.accumulation_steps, {}
            steps = range(step, step + max(1, _ROWS_AT_ONCE * comm.size // self.sampler.batch_size))
            drawn = [self.sampler.batch(each - 1) for each in steps]
            parts = [
                (part(part(rows, comm.rank, comm.size), index, passes), epoch)
                for epoch, rows in drawn
                for index in range(passes)
            ]
            built = iter(self.task.batches(parts))
            for each, (_, rows) in zip(steps, drawn, strict=True):
                self._built[each] = list(islice(built, passes)), len(rows)
        return self._built[step]

    def _update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        if self.config.clip_norm is not None:
            clip_grad_norm_(self.model, self.config.clip_norm)
        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:  # each layer of wrapping costs a small model a percent
            for optimizer in self.optimizer.optimizers:
                optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    @contextmanager
    def scoring(self) -> Iterator[Iterator[Any]]:
        """This rank's batches of the evaluation rows, with the model set up to score them."""
        first, stop = self.sampler.rows, self.sampler.rows + self.eval_rows
        size = math.ceil(
            min(self.config.batch_size, first or stop) / self.config.accumulation_steps
        )
        spans = (np.arange(start, min(start + size, stop)) for start in range(first, stop, size))
        self.model.eval()
        with torch.no_grad(), computing_in(DTYPES[self.config.precision], self.comm.device):
            yield (self.task.batch(part(s, self.comm.rank, self.comm.size), 0) for s in spans)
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
