"""A small click model, trained by the trainer and by a plain loop.

A function whose first arguments are `rank, size` is for `Pool.run`.
"""

import functools
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.checkpoint.flatten import flatten_state
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.weights.tensor import ShardedTensor
from shardwright.trainer.build import build_trainer
from shardwright.trainer.checkpoint.saved_runs import saved_steps
from shardwright.trainer.data.sampler import Sampler
from shardwright.trainer.run import Run
from shardwright.trainer.runtime import devices
from shardwright.trainer.tasks.click.spec import click_spec
from shardwright.trainer.tasks.click.task import ClickTask
from tests.support.commands import metrics
from tests.support.reference import RowwiseAdagrad, assert_same_state

CPU = torch.device("cpu")
# 152 training rows: the fourth batch has two, so that some ranks get none.
SMALL = [
    "data.rows=1153",
    "data.eval_fraction=0.868",
    "data.table_rows=[300,40,3]",
    "data.ids_per_sample=[1,4,1]",
    "model.dim=6",
    "train.batch_size=50",
    "train.max_steps=5",
    "optim.dense.eps=1e-3",
    "optim.tables.eps=1e-3",
    "optim.schedule.warmup_steps=2",
]
LONGER = [
    "train.max_steps=15",
    "train.log_every=1",
    "checkpoint.every_steps=5",
    "checkpoint.keep=3",
]
BF16 = "train.precision=bf16 train.dense_precision=bf16 train.table_precision=bf16"


def own(name):
    return f"model._target_=tests.support.rankers.{name}"


def train(rank, size, overrides):
    """The losses, weights and main scores after five steps, as `assert_same_run` takes them."""
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    losses = [trainer.step(step)[0] for step in range(1, 6)]
    scores = trainer.evaluate()
    basic = {key: scores[key] for key in ("rows", "loss", "auc", "note") if key in scores}
    return losses, sw.full_state_dict(trainer.model), basic


def train_plainly(overrides, clip=None):
    config = load_config([*overrides, "kernel=portable"])
    task = ClickTask(click_spec(config), Communicator(CPU))
    devices.seed(Communicator(CPU), config.seed)
    model = task.build_model(tables_device="cpu")
    dense = [p for name, p in model.named_parameters() if "embeddings" not in name]
    optimizers = [
        torch.optim.Adam(dense, lr=config.optim.dense.lr, eps=1e-3),
        RowwiseAdagrad(model.embeddings.parameters(), lr=config.optim.tables.lr, eps=1e-3),
    ]
    warm_ups = [torch.optim.lr_scheduler.LinearLR(o, 0.5, total_iters=1) for o in optimizers]
    order, losses = Sampler(152, 50, config.seed, shuffle=True), []
    for step in range(5):
        batch = task.batch(order.batch(step)[1], 0)
        loss = torch.nn.BCEWithLogitsLoss()(model(batch), batch.labels)
        model.zero_grad()
        loss.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        for each in (*optimizers, *warm_ups):
            each.step()
        losses.append(loss.item())
    batch = task.batch(np.arange(152, 1153), 0)
    labels = batch.labels[:, 0]
    scores = model(batch)[:, 0].detach().double().sigmoid()
    evaluation = {
        "rows": 1001,
        "loss": log_loss(labels, scores),
        "auc": roc_auc_score(labels, scores),
    }
    return losses, model.state_dict(), evaluation


def assert_same_run(actual, expected):
    assert actual[0] == pytest.approx(expected[0], abs=1e-5)
    assert_same_state(actual[1], expected[1])
    assert actual[2] == pytest.approx(expected[2], abs=2e-5)


def train_from_start(rank, size, overrides, steps=5):
    """The first weights, the losses, the last weights, and all scores."""
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    start = sw.full_state_dict(trainer.model)
    losses = [trainer.step(step)[0] for step in range(1, steps + 1)]
    return start, losses, sw.full_state_dict(trainer.model), trainer.evaluate()


def whole_state(trainer):
    tensors = {}
    flatten_state(
        {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}, tensors
    )
    whole = {
        k: t.whole() if isinstance(t, ShardedTensor) else t.clone() for k, t in tensors.items()
    }
    rates = torch.tensor([group["lr"] for group in trainer.optimizer.param_groups])
    return dict(sorted(whole.items())) | {
        "rates": rates,
        "scale": torch.tensor(trainer.scaler.get_scale()),
    }


def run(rank, size, overrides):
    """Trains to the end, and returns the state that it started from."""
    job = Run(load_config(overrides), Communicator(CPU))
    start = whole_state(job._trainer)
    assert job.train() == 0
    return start


def run_to_last_weights(rank, size, overrides):
    """Returns the last weights. A run's settings of the allocator would outlast it in a worker."""
    with mock.patch("shardwright.trainer.run.return_freed_memory"):
        whole_run = Run(load_config(overrides), Communicator(CPU))
        assert whole_run.train() == 0
    return sw.full_state_dict(whole_run._trainer.model)


def interrupted_copy(source, target):
    shutil.copytree(source, target)
    for step, path in saved_steps(target).items():
        if step > 5:
            shutil.rmtree(path)
    return f"run_dir={target}"


def losses_of_longer(folder):
    """The loss of each step of a run with the settings of `LONGER`."""
    assert [line["step"] for line in metrics(folder)] == list(range(1, 16))
    return [line["loss"] for line in metrics(folder)]


def with_backend(backend):
    torch.compiler.reset()
    return mock.patch("torch.compile", functools.partial(torch.compile, backend=backend))
