"""TorchRec's own way from Criteo text to a model: `prepare`, and then `train` under torchrun.

Both take the trainer's overrides. They use TorchRec's parser, its vocabulary and its data pipe.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torchrec.datasets.criteo import (
    DEFAULT_CAT_NAMES,
    INT_FEATURE_COUNT,
    BinaryCriteoUtils,
    InMemoryBinaryCriteoIterDataPipe,
)
from torchrec.models.dlrm import DLRM

from benchmarks.torchrec_models import CPU, distribute, meta_bags, unfused_parameters
from shardwright.conf.compose import load_config
from shardwright.conf.schema import Config


def _files(config: Config, split: str) -> list[str]:
    return [f"{config.data.path}_{split}_{part}.npy" for part in ("dense", "sparse", "labels")]


def prepare(config: Config) -> None:
    dense, sparse, labels = _files(config, "all")
    BinaryCriteoUtils.tsv_to_npys(config.data.path, dense, sparse, labels)
    folder = os.path.dirname(sparse)
    BinaryCriteoUtils.sparse_to_contiguous([sparse], folder, config.data.min_count)
    contiguous = sparse.removesuffix(".npy") + "_contig_freq.npy"
    paths = dense, contiguous, labels
    for path, train, held_out in zip(
        paths, _files(config, "train"), _files(config, "eval"), strict=True
    ):
        rows = np.load(path)
        cut = round(len(rows) * (1 - config.data.eval_fraction))
        np.save(train, rows[:cut])
        np.save(held_out, rows[cut:])
    np.save(f"{config.data.path}_heights.npy", np.load(contiguous).max(0) + 1)


def _batches(config: Config, split: str) -> InMemoryBinaryCriteoIterDataPipe:
    size = dist.get_world_size()
    return InMemoryBinaryCriteoIterDataPipe(
        "train",  # the other stages take half of a file
        *([path] for path in _files(config, split)),
        batch_size=config.train.batch_size // size,
        rank=dist.get_rank(),
        world_size=size,
    )


def _auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    positives = int(labels.sum())
    negatives_below = (1 - labels[scores.argsort()]).cumsum(0)[labels[scores.argsort()] == 1]
    return float(negatives_below.sum()) / positives / (len(labels) - positives)


def train(config: Config) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    dim = config.model.dim
    bags = meta_bags(DEFAULT_CAT_NAMES, np.load(f"{config.data.path}_heights.npy").tolist(), dim)
    widths = [*config.model.bottom, dim], [*config.model.top, 1]
    model = DLRM(bags, INT_FEATURE_COUNT, *widths, dense_device=CPU)
    model = distribute(model, config.optim.tables.lr, config.train.batch_size, CPU)
    optimizer = torch.optim.Adagrad(unfused_parameters(model), lr=config.optim.dense.lr)
    for batch in _batches(config, "train"):
        logits = model(batch.dense_features, batch.sparse_features).squeeze(1)
        F.binary_cross_entropy_with_logits(logits, batch.labels.float()).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        own = [
            torch.stack([model(b.dense_features, b.sparse_features)[:, 0], b.labels.float()])
            for b in _batches(config, "eval")
        ]
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, torch.cat(own, 1))
    dcp.save(model.state_dict(), checkpoint_id=config.run_dir)
    if dist.get_rank() == 0:
        summary = {"eval": {"auc": _auc(*torch.cat(by_rank, 1).double())}}
        Path(config.run_dir, "summary.json").write_text(json.dumps(summary))
    dist.barrier()
    os._exit(0)  # tearing gloo down can deadlock


if __name__ == "__main__":
    {"prepare": prepare, "train": train}[sys.argv[1]](load_config(sys.argv[2:]))
