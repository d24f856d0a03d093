"""One optimizer step, and one evaluation, for any task."""

import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from shardwright.conf.schema import Train
from shardwright.planner.errors import ShardwrightError
from shardwright.sharding.optim.clip import clip_grad_norm_
from shardwright.sharding.ranks import Ranks
from shardwright.trainer import devices
from shardwright.trainer.data.order import Order, part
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
    scheduler: LRScheduler
    scaler: torch.amp.GradScaler
    order: Order
    eval_rows: int
    ranks: Ranks

    def step(self, step: int) -> tuple[float, int]:
        """Take step `step`, counted from 1. Returns its loss and its samples, over all ranks."""
        ranks, passes = self.ranks, self.config.accumulation_steps
        epoch, rows = self.order.batch(step - 1)
        # Dropout differs by rank, and a step draws the same whatever came before it.
        devices.seed(ranks, self.order.seed, step, ranks.rank)
        own = part(rows, ranks.rank, ranks.size)
        batches = [self.task.batch(part(own, index, passes), epoch) for index in range(passes)]
        counts = self.task.counts(batches, len(rows))
        shares = []
        for batch in batches:
            with self._reducing(batch is batches[-1]):
                with computing_in(DTYPES[self.config.precision], ranks.device):
                    sums = self.task.loss_sums(self.synced, batch)
                share = torch.stack([each / n for each, n in zip(sums, counts, strict=True)]).sum()
                # Gradients are averaged over ranks, and the loss is the sum of the ranks' shares.
                self.scaler.scale(share * ranks.size).backward()
            shares.append(share.detach())
        loss = float(ranks.sum_(torch.stack(shares).sum()))
        check_finite(loss, f"at step {step}")
        self._update()
        return loss, len(rows)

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

    @torch.no_grad()
    def evaluate(self) -> Scores:
        """Score each evaluation row once."""
        first, stop = self.order.rows, self.order.rows + self.eval_rows
        size = math.ceil(min(self.config.batch_size, first) / self.config.accumulation_steps)
        spans = (np.arange(start, min(start + size, stop)) for start in range(first, stop, size))
        batches = (self.task.batch(part(s, self.ranks.rank, self.ranks.size), 0) for s in spans)
        self.model.eval()
        with computing_in(DTYPES[self.config.precision], self.ranks.device):
            scores = self.task.evaluate(self.model, batches)
        self.model.train()
        check_finite(float(scores["loss"] or 0), "in evaluation")
        return scores


def check_finite(loss: float, when: str) -> None:
    if not math.isfinite(loss):
        raise ShardwrightError(
            f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} {when}: training diverged. "
            "Lower optim.dense.lr or optim.tables.lr, or set optim.schedule.warmup_steps."
        )
