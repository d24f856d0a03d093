"""Trains a model of tables alone, under `shard` or under TorchRec. Run by torchrun.

It takes `shape=NAME` and `engine=shard|torchrec`, beside the keys that the harness gives every job.
It uses Shardwright's public names alone, so it also runs on an earlier version.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.peer_log import PeerLog
from benchmarks.table_shapes import SHAPES, draw_ids
from benchmarks.torchrec_models import TablesAlone, keyed_batch, under_shard, under_torchrec

DISTINCT_BATCHES = 16  # their rows together are several times the size of a CPU's cache


def main() -> None:
    settings = dict(word.split("=", 1) for word in sys.argv[1:])
    shape = SHAPES[settings["shape"]]
    torch.set_num_threads(int(settings["cluster.threads_per_rank"]))
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = TablesAlone(shape)
    step = (
        under_shard(model) if settings["engine"] == "shard" else under_torchrec(model, shape.batch)
    )
    started = time.perf_counter()
    batches = [draw_ids(shape, int(os.environ["WORLD_SIZE"])) for _ in range(DISTINCT_BATCHES)]
    every = int(settings["train.log_every"])
    log = PeerLog(settings["run_dir"], every, time.perf_counter() - started)
    keys = shape.keys
    for number in range(int(settings["train.max_steps"])):
        log.step(step(keyed_batch(keys, *batches[number % DISTINCT_BATCHES])))
    log.finish()


if __name__ == "__main__":
    main()
