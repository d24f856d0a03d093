"""One optimizer step, and one evaluation, for any task."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from shardwright.conf.schema import Train
from shardwright.planner.errors import ShardwrightError
from shardwright.sharding.ranks import Ranks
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
    order: Order
    eval_rows: int
    ranks: Ranks

    def step(self, step: int) -> tuple[float, int]:
        """Take step `step`, counted from 1. Returns its loss and its samples, over all ranks."""
        ranks = self.ranks
        epoch, rows = self.order.batch(step - 1)
        batch = self.task.batch(part(rows, ranks.rank, ranks.size), epoch)
        counts = self.task.counts([batch], len(rows))
        with computing_in(DTYPES[self.config.precision], ranks.device):
            sums = self.task.loss_sums(self.synced, batch)
        share = torch.stack([total / n for total, n in zip(sums, counts, strict=True)]).sum()
        # Gradients are averaged over ranks, and the loss is the sum of the ranks' shares.
        (share * ranks.size).backward()
        loss = float(ranks.sum_(share.detach()))
        check_finite(loss, f"at step {step}")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss, len(rows)

    @torch.no_grad()
    def evaluate(self) -> Scores:
        """Score each evaluation row once."""
        first, size = self.order.rows, self.config.batch_size
        stop = first + self.eval_rows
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
