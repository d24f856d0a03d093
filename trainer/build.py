"""From the config to a planned, sharded model that is ready to train."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.conf.schema import Config
from shardwright.planner.plan import Plan
from shardwright.planner.search import make_plan
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.sharding.optim.fused import get_fused_optimizers
from shardwright.sharding.planning import detect_cluster
from shardwright.sharding.ranks import Ranks
from shardwright.sharding.shard import shard
from shardwright.trainer import optimizers
from shardwright.trainer.data.order import Order
from shardwright.trainer.loop import Trainer
from shardwright.trainer.models.click_setup import click_setup, open_clicks
from shardwright.trainer.models.click_task import ClickTask
from shardwright.trainer.setup import describe_cluster, describe_job, table_optimizer


def build_trainer(config: Config, ranks: Ranks) -> tuple[Trainer, Plan]:
    """Collective. A plan that does not fit is refused before any table is allocated."""
    data = open_clicks(config)
    setup, task = click_setup(config.model, data), ClickTask(config, data, ranks)
    plan = make_plan(describe_job(config, setup), describe_cluster(config, detect_cluster(ranks)))

    torch.manual_seed(config.seed)
    model = task.build_model(tables_on_meta=True)
    _move_dense(model, ranks.device)
    shard(model, optimizer=table_optimizer(config), plan=plan, kernel=config.kernel)
    synced = _synchronised(model, ranks)
    dense = optimizers.dense_optimizer(config.optim.dense, model)
    optimizer = CombinedOptimizer([get_fused_optimizers(model), dense])
    order = Order(setup.train_rows, config.train.batch_size, config.seed, config.train.shuffle)
    scheduler = optimizers.scheduler(optimizer, config.optim.schedule, total_steps(config, order))
    trainer = Trainer(
        config.train, task, model, synced, optimizer, scheduler, order, setup.eval_rows, ranks
    )
    return trainer, plan


def total_steps(config: Config, order: Order) -> int:
    return config.train.max_steps or config.train.epochs * order.steps_per_epoch


def _synchronised(model: nn.Module, ranks: Ranks) -> nn.Module:
    """The model under DistributedDataParallel, whose sums go through shared memory if ours do."""
    if ranks.size == 1:
        return model
    synced = DistributedDataParallel(
        model, init_sync=False, forward_sync_buffers=False, gradient_as_bucket_view=True
    )
    if ranks.mailboxes:
        synced.register_comm_hook(ranks, _average)
    return synced


def _average(ranks: Ranks, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(ranks.sum_(bucket.buffer().div_(ranks.size)))
    return done


def _move_dense(model: nn.Module, device: torch.device) -> None:
    """Like `model.to(device)`, but leaving the tables on the meta device."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)
