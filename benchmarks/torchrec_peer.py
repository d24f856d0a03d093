"""Stock TorchRec on the model and data that the trainer's overrides describe. Run by torchrun."""

import sys
import time

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.peer_log import PeerLog
from shardwright.conf.compose import load_config
from shardwright.trainer.data.click.synthetic import SyntheticClicks
from shardwright.trainer.data.sampler import Sampler, part


def main() -> None:
    config = load_config(sys.argv[1:])
    torch.set_num_threads(config.cluster.threads_per_rank or 1)
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    data = SyntheticClicks(config.data, config.seed)
    names, dim = [feature.name for feature in data.shape.features], config.model.dim
    tables = [
        torchrec.EmbeddingBagConfig(f.rows, dim, f.name, feature_names=[f.name])
        for f in data.shape.features
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRM(bags, data.shape.numeric, [*config.model.bottom, dim], [*config.model.top, 1])
    rate = {"lr": config.optim.tables.lr}
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), rate)
    topology = Topology(world_size=size, compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, batch_size=config.train.batch_size // size)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    model = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adagrad(dense, lr=config.optim.dense.lr)

    order = Sampler(data.shape.train_rows, config.train.batch_size, config.seed, shuffle=True)
    batches, started = [], time.perf_counter()
    for step in range(config.train.max_steps):
        labels, numeric, ids, lengths = map(
            torch.from_numpy, data.take(part(order.batch(step)[1], rank, size))[:4]
        )
        batches.append(
            (labels, numeric, torchrec.KeyedJaggedTensor(names, ids, lengths=lengths.view(-1)))
        )

    log = PeerLog(config.run_dir, config.train.log_every, time.perf_counter() - started)
    for labels, numeric, ids in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=config.train.precision == "bf16"):
            logits = model(numeric, ids).squeeze(1).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.step(loss)
    log.finish()


if __name__ == "__main__":
    main()
