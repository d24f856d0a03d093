"""`shard`: turns a model's embedding modules into sharded ones."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright.errors import ShardwrightError, listing
from shardwright.host import cache_home
from shardwright.planner.make_plan import make_plan
from shardwright.planner.plan import Plan, TablePlan
from shardwright.planner.specs.job import TableSpec
from shardwright.sharding import meta_init, torch_private
from shardwright.sharding.api.device import choose_device, cpu_tensors, move_from_cpu
from shardwright.sharding.api.plan import (
    Optimizers,
    Shardings,
    detect_cluster,
    find_tables,
    job_for_model,
    plan_on_first_rank,
    table_optimizers,
)
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.comm.mesh import MeshGroups, mesh_groups
from shardwright.sharding.discovery import DiscoveredModule, DiscoveredTable
from shardwright.sharding.exclusion import Exclusions
from shardwright.sharding.kernels.auto import resolve_kernel
from shardwright.sharding.kernels.choice import kernel_class
from shardwright.sharding.lookup.lookup import Options
from shardwright.sharding.modules.sharded import Sharded
from shardwright.sharding.state_dict import follow_state_dict_options
from shardwright.sharding.tables.allocation import allocate_shards
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.dense import broadcast_dense, refuse_dtensors
from shardwright.sharding.weights.foreign import refuse_foreign_optimizers
from shardwright.sharding.weights.parameter import TableParameter
from shardwright.sharding.weights.unstepped import warn_if_never_stepped

_Model = TypeVar("_Model", bound=nn.Module)

_MANY_PLAIN_MODULES = 8


def shard(
    model: _Model,
    *,
    optimizer: Optimizers,
    plan: Plan | None = None,
    sharding: Shardings = "auto",
    kernel: str = "auto",
    exchange_dtype: torch.dtype | None = None,
    disk_dir: str | os.PathLike[str] | None = None,
    process_group: dist.ProcessGroup | None = None,
    device: torch.device | str | int | None = None,
    exclude: Exclusions = (),
    mesh: DeviceMesh | None = None,
) -> _Model:
    """Shard every embedding table of `model`, in place, over the ranks of a process group.

    >>> model = sw.shard(model, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.05))

    All ranks call this, and later the sharded modules, in the same order. All end up with rank
    0's weights. Weights on the meta device are initialised instead, each rank doing its shards.

    Args:
        model: any module. Its `nn.Embedding` and `nn.EmbeddingBag` modules are sharded, and so are
            our collections and TorchRec's. Pass the whole model that DDP will wrap.
        optimizer: a `TableOptimizer` for all tables, or a dict of them by table name. A table's
            name is its module's path, or its name in a collection.
        plan: from `plan` or `Plan.from_json`. Without it, one is made for the running ranks.
        sharding: `auto`, `table_wise`, `row_wise`, `column_wise` or `replicated`, for all tables
            or as a dict by table name.
        kernel: `auto`, `fbgemm`, `portable`, or `triton` for the GPU kernels.
        exchange_dtype: `torch.bfloat16` halves the bytes sent, and rounds what is sent.
        disk_dir: for the tables that `plan` puts on disk; by default `~/.cache/shardwright`.
        process_group: by default all ranks. Only its members call this, and "rank" then means a
            rank in it. Gradients are averaged over it, so give DistributedDataParallel the same.
        device: where the tables go, with every other parameter and buffer that is on the CPU or
            the meta device. It becomes the current device. By default, tables and meta tensors go
            where the model's first real parameter is, or else to the process group's device.
        exclude: modules, or their paths, that stay plain with all that they hold. They count as
            dense.
        mesh: in place of `process_group`. One of shape (replicate, shard) shards the tables within
            each of its rows, which are replicas. Gradients are averaged over all its ranks.

    Returns:
        The same model. Its tables learn in the `step()` of `get_fused_optimizers(model)`.
    """
    groups = _groups(process_group, mesh)
    all_ranks = Communicator(choose_device(model, device, groups.whole), groups.whole)
    comm = all_ranks.named("shard()")
    staying_on_cpu = cpu_tensors(model) if device is None else []
    with comm.raising_on_all_ranks():
        _check_arguments(plan, sharding, exchange_dtype)
        modules, discovered = find_tables(model, exclude, comm.size)
        refuse_dtensors(model)
        job = job_for_model(model, discovered, optimizer, sharding, comm.size)
        for dtype in {table.weight.dtype for table in discovered}:
            kernel_class(kernel, comm.device, dtype)  # raises if this kernel cannot be used
        paths_to_reset = meta_init.materialise(model, [table.weight for table in discovered])
    _check_same(comm, "model or table optimizer", repr(job))
    _check_same(comm, "exchange_dtype", repr(exchange_dtype))
    _check_same(comm, "shape of the mesh", repr(groups.replicas))
    tables_comm = groups.connect(all_ranks)
    kernel = resolve_kernel(kernel, {table.weight.dtype for table in discovered}, comm)
    if plan is None:
        cluster = detect_cluster(comm).in_replicas(groups.replicas)
        job = replace(job, replicas=groups.replicas)
        if cluster.accelerated:
            job = replace(job, compiled_router=kernel != "portable")
        plan = plan_on_first_rank(comm, lambda: make_plan(job, cluster))
    placements = _placements(plan, discovered, comm.size, groups.replicas)
    _check_same(comm, "plan", repr(placements))
    for spec, placement in zip(job.tables, placements, strict=True):
        _check_remapping(spec, placement)

    optimizers = table_optimizers(optimizer, discovered)
    tables = [
        Table(
            placement,
            dtype=table.weight.dtype,
            optimizer=optimizers.get(table.name),
            comm=tables_comm,
            dynamic=table.dynamic,
        )
        for table, placement in zip(discovered, placements, strict=True)
    ]
    allocate_shards(tables, comm, Path(disk_dir or cache_home()).expanduser())
    uninitialised = _copy_weights(discovered, tables, comm)

    options = Options(kernel, exchange_dtype)
    replacements = {
        id(source.weight): TableParameter(table, options)
        for source, table in zip(discovered, tables, strict=True)
    }
    _replace_parameters(model, replacements)
    follow_state_dict_options(model)
    for module in modules:
        _swap_class(module)._attach(module.path, options)

    paths_to_reset = comm.all_gather_json(paths_to_reset)[0]  # every rank follows rank 0
    collection_leaves = {module.module for module in modules if module.in_collection}
    meta_init.initialise(model, paths_to_reset, uninitialised, collection_leaves)
    move_from_cpu(model, comm.device, staying_on_cpu)
    broadcast_dense(model, comm)
    warn_if_never_stepped(table for table in tables if table.optimizer)
    refuse_foreign_optimizers()
    _advise_collection(modules, comm)
    return model


def _groups(process_group: dist.ProcessGroup | None, mesh: DeviceMesh | None) -> MeshGroups:
    if mesh is not None and process_group is not None:
        raise ShardwrightError("give shard() a mesh or a process_group, not both")
    if mesh is not None:
        return mesh_groups(mesh)
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise ShardwrightError(
            f"process_group must be a group that this rank is a member of, not {process_group!r}"
        )
    return MeshGroups(process_group)


def _check_arguments(
    plan: Plan | None, sharding: Shardings, exchange_dtype: torch.dtype | None
) -> None:
    if plan is not None and not isinstance(plan, Plan):
        raise ShardwrightError(f"plan must be a Plan, as from Plan.from_json, not {plan!r:.80}")
    if plan is not None and sharding != "auto":
        raise ShardwrightError("give shard() a plan or a sharding, not both")
    if exchange_dtype not in (None, torch.float32, torch.bfloat16):
        raise ShardwrightError(f"exchange_dtype must be bfloat16 or float32: {exchange_dtype}")


def _check_same(comm: Communicator, what: str, description: str) -> None:
    """Raise on every rank unless all ranks pass the same `description`. Collective."""
    digests = comm.all_gather_json(hashlib.sha256(description.encode()).hexdigest())
    differing = [str(rank) for rank, digest in enumerate(digests) if digest != digests[0]]
    if differing:
        raise ShardwrightError(
            f"the {what} on rank {listing(differing)} differs from that on rank 0"
        )


def _placements(
    plan: Plan, discovered: list[DiscoveredTable], world_size: int, replicas: int
) -> list[TablePlan]:
    shapes = {table.name: (table.weight.shape[0], table.weight.shape[1]) for table in discovered}
    return plan.for_tables(shapes, world_size, replicas)


def _check_remapping(spec: TableSpec, placement: TablePlan) -> None:
    """Refuse a dynamic or cached table that cannot run as `placement` lays it out."""
    split_by_columns = any(shard.height and shard.width < spec.dim for shard in placement.shards)
    kind = "column_wise" if split_by_columns else placement.sharding
    spec = replace(spec, kinds=(kind,), cache_rows=placement.cache_rows)
    if not spec.remapped:
        return
    obstacle = spec.obstacle_to_remapping()
    if obstacle:
        raise ShardwrightError(f"table '{spec.name}' cannot be dynamic or cached: {obstacle}")


def _copy_weights(
    sources: list[DiscoveredTable], tables: list[Table], comm: Communicator
) -> set[Table]:
    """Fill `tables` from rank 0's unsharded weights. Collective.

    Returns the tables that are still uninitialised, because rank 0 has them on the meta device.
    """
    on_meta = comm.all_gather_json([source.weight.is_meta for source in sources])[0]
    uninitialised = set()
    for source, table, is_meta in zip(sources, tables, on_meta, strict=True):
        if is_meta:
            uninitialised.add(table)
        else:
            _copy_from_first_rank(source.weight.detach(), table)
    return uninitialised


def _copy_from_first_rank(weight: Tensor, table: Table) -> None:
    """Broadcast rank 0's `weight` [rows, dim] into the shards, a block at a time. Collective."""
    comm = table.all_ranks
    for rows in row_blocks(table.rows, table.dim):
        if comm.size == 1:
            table.assign(rows.start, weight[rows])
            continue
        if comm.rank == 0:
            block = weight[rows].to(comm.device).contiguous()
        else:
            block = torch.empty(weight[rows].shape, dtype=weight.dtype, device=comm.device)
        table.assign(rows.start, comm.broadcast_(block))


def _replace_parameters(model: nn.Module, replacements: dict[int, TableParameter]) -> None:
    """Put the sharded weights wherever the old ones are held, and hide them from DDP.

    `replacements` is keyed by the id of the old weight.
    """
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) in replacements:
                module.register_parameter(name, replacements[id(old)])
    for module in model.modules():
        named: Iterable[tuple[str, Tensor]] = module.named_parameters(remove_duplicate=False)
        names = [name for name, value in named if isinstance(value, TableParameter)]
        if names:
            torch_private.hide_from_ddp(module, names)


def _swap_class(discovered: DiscoveredModule) -> Sharded:
    """Change the module's class, in place, to its sharded form."""
    original = type(discovered.module)
    form: type = discovered.form
    if original is not discovered.form.replaces:  # a subclass keeps its own methods
        form = type(f"Sharded{original.__name__}", (original, form), {})
    discovered.module.__class__ = form
    return cast(Sharded, discovered.module)


def _advise_collection(modules: list[DiscoveredModule], comm: Communicator) -> None:
    """Tell the user, on the first of several ranks, what many separate tables cost."""
    count = sum(
        isinstance(found.module, nn.Embedding | nn.EmbeddingBag) and not found.in_collection
        for found in modules
    )
    if count >= _MANY_PLAIN_MODULES and comm.size > 1 and comm.rank == 0:
        warnings.warn(
            f"the model has {count} separate embedding modules, and the ranks wait for each other "
            "at each one's lookup. A collection looks them all up in one exchange:\n"
            "    tables = [sw.TableConfig(name, rows, dim) for name, rows in sizes.items()]\n"
            "    self.bags = sw.EmbeddingBagCollection(tables)\n"
            "    vectors = self.bags(sw.JaggedBatch(list(sizes), ids, lengths))  # side by side",
            stacklevel=3,
        )
