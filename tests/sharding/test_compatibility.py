"""The first rows of the table in docs/library.md. tests/full/test_frameworks.py has the others.

Every run clips, has an op on a weight, and is resumed on another number of ranks.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import shardwright as sw
from tests.support import ranker
from tests.support.marks import cross


def build(size, dense_sync, replicas, dynamic):
    shape, names = ((replicas, size // replicas), ("replicate", "shard"))
    if replicas == 1:
        shape, names = shape[1:], names[1:]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    model = ranker.Ranker(dynamic)
    sw.shard(model, optimizer=ranker.RULES, sharding="row_wise", mesh=mesh)
    if dense_sync == "ddp":
        return DistributedDataParallel(model)
    tables = set(model.parameters()) - set(sw.dense_parameters(model))
    return fully_shard(model, mesh=mesh, ignored_params=tables)


def save(folder, stock, model, optimizer):
    if stock:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    else:
        sw.save_checkpoint(folder, {"model": model, "optimizer": optimizer})


def load(folder, stock, model, optimizer):
    if stock:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    else:
        sw.load_checkpoint(folder, {"model": model, "optimizer": optimizer})


def train_epoch(rank, size, folder, epoch, dense_sync, replicas, stock):
    """The second epoch is compiled. Stock checkpoints cannot hold a dynamic table."""
    model = build(size, dense_sync, replicas, dynamic=not stock)
    optimizer = ranker.optimizer_of(model)
    scheduler = ranker.schedule(optimizer)
    forward = model
    if epoch == 2:
        load(folder / "1", stock, model, optimizer)
        torch.compiler.reset()
        forward = torch.compile(model, backend="aot_eager")
    for batch in DataLoader(ranker.rows(), ranker.BATCH):
        forward(*(column[rank::size] for column in batch)).backward()
        sw.clip_grad_norm_(model, ranker.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    save(folder / str(epoch), stock, model, optimizer)
    ranker.assert_trained(sw.full_state_dict(model), epoch)


MESHES = {  # the ranks and the replicas of each epoch
    "1-D": [(2, 1), (3, 1)],
    "2-D": [(4, 2), (2, 2)],
}
QUICK = [("1-D", "ddp", "our checkpoint"), ("2-D", "fsdp", "stock dcp")]


@pytest.mark.parametrize(
    ("mesh", "dense_sync", "checkpoint"),
    cross(MESHES, ["ddp", "fsdp"], ["our checkpoint", "stock dcp"], quick=lambda *c: c in QUICK),
)
def test_a_run_resumes_compiled_on_other_ranks(pool, tmp_path, mesh, dense_sync, checkpoint):
    stock = checkpoint == "stock dcp"
    for epoch, (size, replicas) in enumerate(MESHES[mesh], 1):
        pool.run(size, train_epoch, tmp_path, epoch, dense_sync, replicas, stock)
