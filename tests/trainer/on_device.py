"""Runs of the trainer on the pretend accelerator, for the workers of `device_pool`."""

import contextlib
import gc
from unittest import mock

import torch

import shardwright as sw
from shardwright.planner.cost import overheads
from shardwright.trainer.build import build_trainer
from tests.support import pretend
from tests.support.pretend import training
from tests.trainer.training import SMALL

# 152 training rows, and 60 for evaluation.
DLRM = [*SMALL, "data.rows=212", "data.eval_fraction=0.283", "watch.tensorboard=false"]
ON_CPU = "cluster.device=cpu"
# In each job the tables take less than half of the peak, so that the rest is put to the test.
CLICKS = ["data.table_rows=[3000,2000,500,40]", "data.rows=5000", "train.batch_size=1024"]
CLICKS += ["model.dim=64", "model.bottom=[128]", "model.top=[128,64]"]


def on_host(state):
    return {key: tensor.cpu() for key, tensor in state.items()}


def losses_and_scores(rank, size, overrides):
    trainer = training.trainer_of(overrides)
    return [trainer.step(step)[0] for step in range(1, 6)], trainer.evaluate()


def train_on_streams(rank, size, overrides, without=None):
    """With an evaluation between two steps. `without` names a call that is to do nothing."""
    with pretend.watched() as watch, contextlib.ExitStack() as patches:
        trainer = training.trainer_of(overrides)
        if without == "second stream":
            trainer.streams._last = trainer.streams._next
        elif without:
            owner = torch.Tensor if without == "record_stream" else pretend.streams.Stream
            patches.enter_context(mock.patch.object(owner, without))
        trainer.queue_step(1)
        scores = trainer.evaluate()
        for step in (2, 3, 4):
            trainer.queue_step(step)
        losses = trainer.read_losses()
    side_files = {line.partition(":")[0] for line in watch.side_lines}
    weights = on_host(sw.full_state_dict(trainer.model))
    return (losses, scores), weights, dict(watch.races), side_files


def start_afresh():
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()


def estimate_over_peak(rank, size, overrides):
    """The estimate of this rank's tensors, as a multiple of their peak in two steps."""
    start_afresh()
    before = torch.accelerator.memory_allocated()
    trainer, plan = build_trainer(*training.config_and_ranks(overrides))
    for step in (1, 2):
        trainer.step(step)
    peak = torch.accelerator.max_memory_allocated() - before
    items = plan.ranks[rank].items
    assert items["weights"] + items["optimizer_state"] < peak / 2
    return sum(size for item, size in items.items() if item not in overheads.ITEMS) / peak
