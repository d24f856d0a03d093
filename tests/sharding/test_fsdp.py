"""FSDP2 on the dense layers of a sharded model, against the unsharded model in plain PyTorch."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.sharding.tables import split_bf16
from shardwright.sharding.weights.dtensors import is_dtensor, local, sharded_like
from tests.support import reference
from tests.support.marks import slow

SAMPLES = 12
TABLES = {"lr": 0.1, "eps": 1e-3}
SETTINGS = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.01}
DENSE = {  # for the sharded model, and for the plain one
    "adamw": (torch.optim.AdamW, torch.optim.AdamW),
    "lamb": (sw.Lamb, reference.Lamb),
}


class Net(nn.Module):
    """Rows of 7 split unevenly, and the last layer's one row leaves all ranks but one with none."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(20, 4)
        self.tags = nn.EmbeddingBag(30, 4)
        self.body = nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 4))
        self.tied = nn.Linear(4, 20)
        self.tied.weight = self.items.weight
        self.last = nn.Linear(4, 1)

    def forward(self, items, tags, labels):
        hidden = self.body(torch.cat([self.items(items), self.tags(tags)], 1))
        error = self.last(hidden).squeeze(1) - labels
        return error.square().mean() + nn.functional.cross_entropy(
            self.tied(hidden), tags[:, 0] % 20
        )


def batch(step, rank=0, size=1):
    generator = torch.Generator().manual_seed(step)
    items = torch.randint(20, (SAMPLES,), generator=generator)
    tags = torch.randint(30, (SAMPLES, 3), generator=generator)
    labels = torch.rand(SAMPLES, generator=generator)
    return [tensor[rank::size] for tensor in (items, tags, labels)]


def fresh(seed=0):
    torch.manual_seed(seed)
    return Net()


def sharded(size, layout, seed=0, dtype=torch.float32):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = sw.shard(
        fresh(seed).to(dtype), optimizer=sw.TableOptimizer("adagrad", **TABLES), sharding="row_wise"
    )
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "hybrid":
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh("cpu", (size,))
    tables = set(model.parameters()) - set(sw.dense_parameters(model))
    if layout != "root":
        fully_shard(model.body, mesh=mesh)
    if layout == "submodules":  # `last` stays plain
        fully_shard(model.tied, mesh=mesh, ignored_params=tables)
        for parameter in model.last.parameters():
            parameter.register_post_accumulate_grad_hook(average_gradient)
    else:
        fully_shard(model, mesh=mesh, ignored_params=tables)
    return model


def average_gradient(parameter):
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def optimizer_of(model, rule):
    dense = DENSE[rule][0](sw.dense_parameters(model), **SETTINGS)
    return sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])


def train(model, optimizer, steps, rank, size, order=2.0):
    norms = []
    for step in steps:
        model(*batch(step, rank, size)).backward()
        norms.append(sw.clip_grad_norm_(model, 0.2, order))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def plain_run(rule, steps=range(5), order=2.0):
    model = fresh()
    tables = [model.items.weight, model.tags.weight]
    dense = list(set(model.parameters()) - set(tables))
    optimizers = [torch.optim.Adagrad(tables, **TABLES), DENSE[rule][1](dense, **SETTINGS)]
    norms = []
    for step in steps:
        model(*batch(step)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2, order))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert min(norms) > 0.2
    return model.state_dict(), norms


def check_training(rank, size, layout, rule, order):
    model = sharded(size, layout)
    assert is_dtensor(model.body[0].weight)
    norms = train(model, optimizer_of(model, rule), range(5), rank, size, order)
    with torch.no_grad():
        model(*batch(9, rank, size))  # leaves the root's parameters gathered
    state = sw.full_state_dict(model)
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    expected, expected_norms = plain_run(rule, order=order)
    torch.testing.assert_close(norms, expected_norms)
    reference.assert_same_state(state, expected)


@pytest.mark.parametrize(
    ("layout", "rule", "order"),
    [("root", "adamw", 2.0), ("nested", "lamb", math.inf), ("submodules", "lamb", 1.0)],
)
@pytest.mark.parametrize("size", [slow(2), 3])
def test_clipped_training_equals_plain_pytorch(pool, size, layout, rule, order):
    pool.run(size, check_training, layout, rule, order)


def check_scaler(rank, size, layout):
    model = sharded(size, layout)
    optimizer = optimizer_of(model, "lamb")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(6):
        scaler.scale(model(*batch(step, rank, size))).backward()
        if step == 2 and rank == size - 1:
            local(model.body[0].weight.grad)[0, 0] = math.inf
        scaler.unscale_(optimizer)
        sw.clip_grad_norm_(model, 0.2)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 512
    expected, _ = plain_run("lamb", steps=[0, 1, 3, 4, 5])
    reference.assert_same_state(sw.full_state_dict(model), expected)


@pytest.mark.parametrize(("size", "layout"), [(3, "root"), (2, "submodules")])
def test_all_ranks_skip_a_step_that_overflows_in_one_ranks_part(pool, size, layout):
    pool.run(size, check_scaler, layout)


def save_after_two_steps(rank, size, layout, rule, folder):
    model = sharded(size, layout)
    optimizer = optimizer_of(model, rule)
    train(model, optimizer, range(2), rank, size)
    sw.save_checkpoint(folder, {"model": model, "optimizer": optimizer})


def check_resumed(rank, size, layout, rule, folder):
    model = sharded(size, layout, seed=1)
    optimizer = optimizer_of(model, rule)
    expected, _ = plain_run(rule)
    for _ in range(2):  # into an optimizer that has no state yet, and then into one that has
        sw.load_checkpoint(folder, {"model": model, "optimizer": optimizer})
        for parameter, state in optimizer.optimizers[1].state.items():
            assert local(state["exp_avg"]).shape == local(parameter).shape
        train(model, optimizer, range(2, 5), rank, size)
        reference.assert_same_state(sw.full_state_dict(model), expected)


@pytest.mark.parametrize(
    ("rule", "saved", "loaded"),
    [
        ("adamw", (2, "nested"), [(2, "root"), (2, "ddp"), (3, "submodules")]),
        slow("lamb", (3, "root"), [(3, "ddp"), (2, "nested"), (1, "root")]),
        slow("adamw", (2, "ddp"), [(3, "nested")]),
    ],
)
def test_a_checkpoint_loads_with_or_without_fsdp_on_any_ranks(pool, tmp_path, rule, saved, loaded):
    pool.run(saved[0], save_after_two_steps, saved[1], rule, tmp_path / "saved")
    for size, layout in loaded:
        pool.run(size, check_resumed, layout, rule, tmp_path / "saved")


def test_each_part_is_written_once_by_a_rank_that_holds_it(pool, tmp_path):
    pool.run(4, save_after_two_steps, "hybrid", "lamb", tmp_path / "saved")
    pool.run(4, check_resumed, "hybrid", "lamb", tmp_path / "saved")
    stored = read_manifest(tmp_path / "saved")["tensors"]

    def chunks(key):
        return [(chunk["file"], chunk["start"], chunk["shape"]) for chunk in stored[key]["chunks"]]

    halves = [("rank_0.safetensors", [0, 0], [4, 8]), ("rank_1.safetensors", [4, 0], [3, 8])]
    assert chunks("model/body.0.weight") == halves
    assert chunks("optimizer/optimizers/1/state/0/exp_avg") == halves
    assert chunks("model/last.weight") == [("rank_0.safetensors", [0, 0], [1, 4])]


def check_split_master(rank, size, rule, folder):
    """Gradients are set by hand, since their sum in bf16 would depend on the ranks."""
    from torch.distributed.tensor import distribute_tensor

    def build(seed):
        model = sharded(size, "nested", seed, torch.bfloat16)
        optimizer = sw.SplitMaster(sw.dense_parameters(model), DENSE[rule][0], **SETTINGS)
        return list(sw.dense_parameters(model)), {"model": model, "optimizer": optimizer}

    parameters, state = build(seed=0)
    masters = [parameter.detach().full_tensor().float() for parameter in parameters]
    plain = DENSE[rule][1](masters, **SETTINGS)
    for step in range(5):
        if step == 2:
            sw.save_checkpoint(folder, state)
            parameters, state = build(seed=1)
            sw.load_checkpoint(folder, state)
        torch.manual_seed(step)
        for parameter, master in zip(parameters, masters, strict=True):
            gradient = torch.randn(master.shape).bfloat16()
            master.grad = gradient.float()
            parameter.grad = distribute_tensor(
                gradient, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        state["optimizer"].step()
        plain.step()
    lower_halves = state["optimizer"].state_dict()["lower_halves"]
    for parameter, lower, master in zip(parameters, lower_halves, masters, strict=True):
        upper = parameter.detach().full_tensor()
        whole_lower = sharded_like(lower, local(lower).int()).full_tensor().short()
        torch.testing.assert_close(split_bf16.join(upper, whole_lower), master, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("size", "rule"), [(2, "adamw"), slow(3, "lamb")])
def test_split_master_steps_as_in_fp32_and_resumes(pool, tmp_path, size, rule):
    pool.run(size, check_split_master, rule, tmp_path / "saved")


def check_refusals(rank, size, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (size,))
    optimizer = sw.TableOptimizer("sgd", lr=0.1)
    model = fresh()
    fully_shard(model.body, mesh=mesh)
    with pytest.raises(sw.ShardwrightError, match=r"is a DTensor already. Call shard\(\) first"):
        sw.shard(model, optimizer=optimizer)
    with pytest.raises(sw.ShardwrightError, match=r"table 'items'.*so fully_shard.*ignored_params"):
        fully_shard(sw.shard(fresh(), optimizer=optimizer), mesh=mesh)

    alone, _ = dist.new_subgroups(1)
    model = sw.shard(fresh(), optimizer=optimizer, process_group=alone)
    fully_shard(model.body, mesh=mesh)
    with pytest.raises(sw.ShardwrightError, match=rf"on ranks \[0, 1\], but ranks \[{rank}\] save"):
        sw.save_checkpoint(folder / str(rank), {"model": model})


def test_fsdp_before_shard_over_a_table_or_on_other_ranks_is_refused(pool, tmp_path):
    pool.run(2, check_refusals, tmp_path)
    assert not list(tmp_path.iterdir())
