"""The training loop of a DLRM peer, on the data that the trainer's overrides describe."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.peer_log import PeerLog
from shardwright.conf.compose import load_config
from shardwright.conf.schema import Config
from shardwright.trainer.data.click.rows import ClickShape
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.sampler import Sampler, part
from shardwright.trainer.runtime.devices import choose_device

# The model maps numeric features and a batch of ids to logits [samples, 1].
Build = Callable[
    [Config, ClickShape, torch.device], tuple[nn.Module, Sequence[torch.optim.Optimizer]]
]


def train_peer(build: Build, make_batch: Callable[[list[str], Tensor, Tensor], Any]) -> None:
    """`make_batch` takes keys, ids and lengths. All batches are on the device before step 1."""
    config = load_config(sys.argv[1:])
    torch.set_num_threads(config.cluster.threads_per_rank or 1)
    device = choose_device(config.cluster)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, size = dist.get_rank(), dist.get_world_size()
    data = SyntheticClicks(config.data, config.seed)
    names = [feature.name for feature in data.shape.features]
    model, optimizers = build(config, data.shape, device)

    order = Sampler(data.shape.train_rows, config.train.batch_size, config.seed, shuffle=True)
    batches, started = [], time.perf_counter()
    for step in range(config.train.max_steps):
        arrays = data.take(part(order.batch(step)[1], rank, size))[:4]
        labels, numeric, ids, lengths = (torch.from_numpy(array).to(device) for array in arrays)
        batches.append((labels[:, 0], numeric, make_batch(names, ids, lengths.view(-1))))

    log = PeerLog(config.run_dir, config.train.log_every, time.perf_counter() - started)
    for labels, numeric, ids in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16"):
            logits = model(numeric, ids).squeeze(1).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        log.step(loss)
    log.finish()
