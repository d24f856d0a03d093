"""One optimizer step, and one evaluation, for any task."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from shardwright.conf.schema import Train
from shardwright.planner.errors import ShardwrightError
from shardwright.sharding.optim.clip import clip_grad_norm_
from shardwright.sharding.ranks import Ranks
from shardwright.trainer import devices
from shardwright.trainer.data.order import Order, part
from shardwright.trainer.phases import Phases
from shardwright.trainer.precision import DTYPES, computing_in
from shardwright.trainer.task import Scores, Task


@dataclass
class Trainer:
    """Every method is collective."""

    config: Train
    task: Task[Any]
    model: nn.Module
    synced: nn.Module  # the model under DistributedDataParallel
    optimizer: torch.optim.Optimizer
    scheduler: LambdaLR
    scaler: torch.amp.GradScaler
    order: Order
    eval_rows: int
    ranks: Ranks
    prefetches: bool = False  # some tables lie on disk
    _ahead: dict[int, tuple[list[Any], int]] = field(default_factory=dict)
    phases: Phases = field(default_factory=Phases)

    def step(self, step: int) -> tuple[float, int]:
        """Take step `step`, counted from 1. Returns its loss and its samples, over all ranks."""
        ranks = self.ranks
        with self.phases("data"):
            batches, samples = self._ahead.pop(step) if step in self._ahead else self.batches(step)
            counts = self.task.counts(batches, samples)
        # Dropout differs by rank, and a step draws the same whatever came before it.
        devices.seed(ranks, self.order.seed, step, ranks.rank)
        shares = []
        for index, batch in enumerate(batches, 1):
            with self._reducing(batch is batches[-1]):
                with (
                    self.phases("forward"),
                    computing_in(DTYPES[self.config.precision], ranks.device),
                ):
                    sums = self.task.loss_sums(self.synced, batch)
                if self.prefetches:
                    self._prefetch(step, batches[index:])
                share = torch.stack([each / n for each, n in zip(sums, counts, strict=True)]).sum()
                # Gradients are averaged over ranks, and the loss is the sum of the ranks' shares.
                with self.phases("backward"):
                    self.scaler.scale(share * ranks.size).backward()
            shares.append(share.detach())
        loss = float(ranks.sum_(torch.stack(shares).sum()))
        check_finite(loss, f"at step {step}")
        with self.phases("optimizer"):
            self._update()
        return loss, samples

    def batches(self, step: int) -> tuple[list[Any], int]:
        """This rank's batch for each pass of the step, and the samples of all ranks."""
        epoch, rows = self.order.batch(step - 1)
        own, passes = part(rows, self.ranks.rank, self.ranks.size), self.config.accumulation_steps
        return [self.task.batch(part(own, n, passes), epoch) for n in range(passes)], len(rows)

    def _prefetch(self, step: int, passes_left: list[Any]) -> None:
        with self.phases("data"):
            if not passes_left:
                self._ahead = {step + 1: self.batches(step + 1)}
            self.task.prefetch(self.model, (passes_left or self._ahead[step + 1][0])[0])

    def _reducing(self, now: bool) -> AbstractContextManager[object]:
        if now or not isinstance(self.synced, DistributedDataParallel):
            return nullcontext()
        return self.synced.no_sync()

    def _update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        if self.config.clip_norm is not None:
            clip_grad_norm_(self.model, self.config.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with warnings.catch_warnings():  # it objects when an overflow has skipped the first step
            warnings.filterwarnings("ignore", "Detected call of")
            self.scheduler.step()

    @contextmanager
    def scoring(self) -> Iterator[Iterator[Any]]:
        """This rank's batches of the evaluation rows, with the model set up to score them."""
        first, stop = self.order.rows, self.order.rows + self.eval_rows
        size = math.ceil(
            min(self.config.batch_size, first or stop) / self.config.accumulation_steps
        )
        spans = (np.arange(start, min(start + size, stop)) for start in range(first, stop, size))
        self.model.eval()
        with torch.no_grad(), computing_in(DTYPES[self.config.precision], self.ranks.device):
            yield (self.task.batch(part(s, self.ranks.rank, self.ranks.size), 0) for s in spans)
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
