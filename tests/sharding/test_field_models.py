"""Models in the usual style of the field, sharded with no edit, against plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from examples.matrix_factorisation import MatrixFactorisation
from examples.sasrec import ITEMS, LENGTH, SASRec, histories
from tests.support.marks import slow
from tests.support.reference import RowwiseAdagrad, assert_same_state

BATCH = 12


def factorisation_loss(model, part):
    batch = torch.randint(20, (BATCH,)), torch.randint(30, (BATCH,)), 5 * torch.rand(BATCH)
    return model(*(column[part] for column in batch))


def sasrec_loss(model, part):
    history, following = histories(BATCH)
    return nn.functional.cross_entropy(model(history[part]), following[part] - 1)


MODELS = {
    "factorisation": (lambda: MatrixFactorisation(20, 30, l2=0.01), factorisation_loss),
    "sasrec": (lambda: SASRec(ITEMS, LENGTH, dim=16), sasrec_loss),
}


def train(model, optimizers, loss, part):
    torch.manual_seed(1)
    for _ in range(5):
        loss(model, part).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def compare(rank, size, name, sharding):
    build, loss = MODELS[name]
    torch.manual_seed(0)
    model = build()
    plain = copy.deepcopy(model)
    tables = [module.weight for module in plain.modules() if isinstance(module, nn.Embedding)]
    dense = [p for p in plain.parameters() if not any(p is table for table in tables)]
    optimizers = RowwiseAdagrad(tables, lr=0.05, eps=1e-3), torch.optim.AdamW(dense, eps=1e-3)
    train(plain, optimizers, loss, slice(None))

    rule = sw.TableOptimizer("rowwise_adagrad", lr=0.05, eps=1e-3)
    sw.shard(model, optimizer=rule, sharding=sharding)
    dense = torch.optim.AdamW(sw.dense_parameters(model), eps=1e-3)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    train(DistributedDataParallel(model), [optimizer], loss, slice(rank, None, size))
    assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("sharding", ["auto", "row_wise"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [2, slow(3)])
def test_trains_as_unsharded(pool, size, name, sharding):
    pool.run(size, compare, name, sharding)
