"""Sharded modules, through the public API alone: every kernel, plan and kind of table."""

import copy
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from tests.fuzz.tensors import EDGES, relaid
from tests.support.reference import RowwiseAdagrad, assert_same_state

DIMS = (1, 3, 4, 16, 17, 32, 64, 65, 128, 130)
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.01}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.01, "eps": 0.1}),
    "rowwise_adagrad": (RowwiseAdagrad, {"lr": 0.01, "eps": 0.1}),
}


def lookup(rng, folder):
    """Sound batches train as in plain PyTorch. A faulty one on one rank raises on all."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    case = rng.choice((Sequence, Bag, Collection))(rng)
    name = rng.choice(list(OPTIMIZERS))
    reference, settings = OPTIMIZERS[name]
    plain = case.module
    model = _shard(rng, plain, sw.TableOptimizer(name, **settings), size, folder)
    optimizers = sw.get_fused_optimizers(model), reference(plain.parameters(), **settings)
    for _ in range(3):
        sound = case.batch(rng)
        faulty = _with_fault(rng, sound, case.rows)
        culprit = rng.randrange(size)
        with pytest.raises(sw.ShardwrightError):
            case.call(model, faulty if rank == culprit else sound)

        # Every rank has the same batch, so the averaged gradient is that of one batch.
        expected = case.call(plain, sound)
        given = {key: _as_given(rng, tensor) for key, tensor in sound.items()}
        actual = case.call(model, given)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        gradient = torch.randn(expected.shape)
        expected.backward(gradient)
        actual.backward(relaid(rng, gradient))
        for tensor in given.values():  # a loader may reuse its buffers before the step
            tensor.fill_(2**30)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(sw.full_state_dict(model), plain.state_dict(), atol=1e-4)


def _shard(rng, plain, optimizer, size, folder):
    model = copy.deepcopy(plain)
    options = {"kernel": rng.choice(("auto", "auto", "fbgemm", "portable"))}
    if isinstance(plain, sw.EmbeddingBagCollection) and rng.random() < 0.3:
        on_disk = {table.name: {"cache_rows": table.rows} for table in plain.configs}
        options["disk_dir"] = folder
        options["plan"] = sw.plan(
            model, optimizer=optimizer, world_size=size, disk_per_rank="1GiB", constraints=on_disk
        )
    else:
        options["sharding"] = rng.choice(("table_wise", "row_wise", "column_wise", "replicated"))
    return sw.shard(model, optimizer=optimizer, **options)


def _as_given(rng, tensor):
    narrowed = tensor.dtype == torch.int64 and rng.random() < 0.3
    return relaid(rng, tensor.int() if narrowed else tensor)


def _integers(values):
    return torch.tensor(list(values), dtype=torch.int64)


def _bags(rng, count, rows, weighted):
    """`count` bags, among them empty ones and long ones."""
    longest = rng.choice((0, 1, 3, 70))
    lengths = [rng.randint(0, longest) for _ in range(count)]
    batch = {"ids": torch.randint(rows, (sum(lengths),)), "lengths": _integers(lengths)}
    return batch | ({"weights": torch.randn(sum(lengths))} if weighted else {})


class Sequence:
    def __init__(self, rng):
        self.rows = rng.choice((1, 2, 50))
        self.module = nn.Embedding(self.rows, rng.choice(DIMS), rng.choice((None, 0)))

    def batch(self, rng):
        shape = [rng.choice((0, 1, 5, 5)) for _ in range(rng.randrange(3))]
        return {"ids": torch.randint(self.rows, shape)}

    def call(self, module, batch):
        return module(batch["ids"])


class Bag:
    def __init__(self, rng):
        self.rows = rng.choice((1, 2, 50))
        self.module = nn.EmbeddingBag(
            self.rows,
            rng.choice(DIMS),
            mode=rng.choice(("sum", "mean")),
            include_last_offset=rng.random() < 0.5,
            padding_idx=rng.choice((None, None, 0)),
        )

    def batch(self, rng):
        weighted = self.module.mode == "sum" and rng.random() < 0.5
        batch = _bags(rng, rng.choice((1, 2, 19)), self.rows, weighted)
        offsets = _integers(accumulate(batch.pop("lengths").tolist(), initial=0))
        return batch | {"offsets": offsets if self.module.include_last_offset else offsets[:-1]}

    def call(self, module, batch):
        return module(batch["ids"], batch["offsets"], batch.get("weights"))


class Collection:
    def __init__(self, rng):
        self.rows = rng.choice((1, 2, 50))
        self.weighted = rng.random() < 0.5
        tables = [
            sw.TableConfig(
                f"t{table}",
                self.rows,
                rng.choice(DIMS),
                features=[f"f{table}_{feature}" for feature in range(rng.randint(1, 2))],
                pooling="sum" if self.weighted else rng.choice(("sum", "mean")),
            )
            for table in range(rng.randint(1, 3))
        ]
        self.module = sw.EmbeddingBagCollection(tables)
        self.keys = rng.sample(self.module.feature_names, len(self.module.feature_names))

    def batch(self, rng):
        return _bags(rng, len(self.keys) * rng.choice((0, 1, 2, 19)), self.rows, self.weighted)

    def call(self, module, batch):
        tensors = batch["ids"], batch["lengths"], batch.get("weights")
        return module(sw.JaggedBatch(self.keys, *tensors))


def _with_fault(rng, batch, rows):
    """A copy of `batch` in which one entry is certain to be unusable."""
    key = rng.choice(list(batch))
    tensor = batch[key]
    faults = [tensor.to("meta"), tensor.to_sparse(), tensor.cfloat(), tensor.tolist()]
    if key == "weights":
        faults += [torch.ones(len(tensor) + 1), tensor[None]]
    else:
        faults += [tensor.float(), tensor.short()]
    if key != "weights" and tensor.numel():
        wrong = tensor.clone()
        too_large = rows if key == "ids" else batch["ids"].numel() + 1
        wrong.view(-1)[rng.randrange(wrong.numel())] = rng.choice((too_large, *EDGES))
        faults += [wrong] * 6
    if key == "lengths" and len(tensor) >= 3:  # their sum wraps around to the right total
        wrapping = tensor.clone()
        wrapping[:3] = _integers([2**63 - 1, 2**63 - 1, int(tensor[:3].sum()) + 2])
        faults += [wrapping] * 6
    if key == "offsets":  # every difference wraps around to a positive one
        faults += [torch.cat([_integers([0, 2**62, 2**63 - 1, -(2**62)]), tensor])] * 3
    return batch | {key: rng.choice(faults)}
