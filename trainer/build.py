"""From the config to a planned, sharded model that is ready to train."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.conf.schema import Config, Train
from shardwright.planner.plan import Plan
from shardwright.sharding import torch_private
from shardwright.sharding.api.optimizers import get_fused_optimizers
from shardwright.sharding.api.plan import detect_cluster
from shardwright.sharding.api.shard import shard
from shardwright.sharding.comm.communicator import Ranks
from shardwright.sharding.discovery import discover
from shardwright.sharding.integrations.torchrec import load_torchrec
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.sharding.weights.dense import dense_parameters
from shardwright.trainer import optim
from shardwright.trainer.catalogue import open_setup
from shardwright.trainer.data.sampler import Order
from shardwright.trainer.job import table_optimizers
from shardwright.trainer.planning import describe_cluster, plan_for
from shardwright.trainer.runtime import devices
from shardwright.trainer.runtime.dense_sync import Averaging
from shardwright.trainer.runtime.precision import DTYPES
from shardwright.trainer.tasks.bert.spec import BertSetup
from shardwright.trainer.tasks.click.spec import ClickSetup
from shardwright.trainer.tasks.click.task import ClickTask
from shardwright.trainer.tasks.protocol import Task
from shardwright.trainer.tasks.spec import Setup
from shardwright.trainer.trainer import Trainer


def build_trainer(config: Config, ranks: Ranks, setup: Setup | None = None) -> tuple[Trainer, Plan]:
    """Collective. A plan that does not fit is refused before any table is allocated."""
    setup = setup or open_setup(config)
    task = _task(setup, ranks)
    plan = plan_for(config, setup, describe_cluster(config, ranks.size, detect_cluster(ranks)))

    devices.seed(ranks, config.seed)
    model = task.build_model()
    _convert(model, config.train, ranks.device)
    tables = _shard(model, config, plan, ranks)
    task.initialise(model)
    taken = {id(p) for each in tables for group in each.param_groups for p in group["params"]}
    dense = [p for p in dense_parameters(model) if id(p) not in taken]
    averaging, groups = Averaging(model, dense, ranks), task.parameter_groups(dense)
    optimizer = CombinedOptimizer([*tables, optim.dense_optimizer(config.optim.dense, groups)])
    train = config.train
    order = Order(setup.train_rows, train.batch_size, config.seed, train.shuffle, setup.by_blocks)
    scheduler = optim.Scheduler(optimizer, config.optim.schedule, total_steps(config, order))
    scaler = torch.amp.GradScaler(ranks.device.type, enabled=config.train.precision == "fp16")
    parts = task, model, averaging, optimizer, scheduler, scaler, order, setup.eval_rows, ranks
    return Trainer(train, *parts, any(table.cache_rows for table in plan.tables)), plan


def _task(setup: Setup, ranks: Ranks) -> Task[Any]:
    if isinstance(setup, BertSetup):
        from shardwright.trainer.tasks.bert.task import BertTask  # it needs the extra

        return BertTask(setup, ranks)
    assert isinstance(setup, ClickSetup)
    return ClickTask(setup, ranks)


def _shard(model: nn.Module, config: Config, plan: Plan, ranks: Ranks) -> list[Optimizer]:
    """Shard the tables under the chosen runtime, and return their optimizers."""
    rules = table_optimizers(config, [table.name for table in plan.tables])
    if config.runtime == "native":
        wire = DTYPES[config.train.exchange_precision]
        shard(
            model,
            optimizer=rules,
            plan=plan,
            kernel=config.kernel,
            exchange_dtype=wire,
            disk_dir=config.cluster.disk_dir,
        )
        return [get_fused_optimizers(model)]
    load_torchrec()
    from shardwright.sharding.integrations.torchrec.runtime import TorchRecBags

    assert isinstance(model.embeddings, EmbeddingBagCollection)
    bags = TorchRecBags(model.embeddings, plan, rules[plan.tables[0].name], ranks)
    model.add_module("embeddings", bags)
    torch_private.hide_from_ddp(model, (name for name, _ in bags.named_parameters("embeddings")))
    return [get_fused_optimizers(model), *bags.replicated_optimizers()]


def total_steps(config: Config, order: Order) -> int:
    return config.train.max_steps or config.train.epochs * order.steps_per_epoch


def _convert(model: nn.Module, config: Train, device: torch.device) -> None:
    """Give all weights their precision, and move those that are not on the meta device."""
    tables = {id(table.weight) for table in discover(model)[1]}
    for parameter in model.parameters():
        precision = config.table_precision if id(parameter) in tables else config.dense_precision
        home = parameter.device if parameter.is_meta else device
        parameter.data = parameter.data.to(home, DTYPES[precision])
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
