"""From the config to a planned, sharded model that is ready to train."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardwright.conf.schema import Config, Train
from shardwright.errors import ShardwrightError, listing
from shardwright.planner.plan import Plan
from shardwright.planner.specs.hardware import load_hardware
from shardwright.planner.specs.job import rows_built_at_once
from shardwright.sharding import torch_private
from shardwright.sharding.api.optimizers import get_fused_optimizers
from shardwright.sharding.api.plan import detect_cluster, find_tables, plan_on_first_rank
from shardwright.sharding.api.shard import shard
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.discovery import discover
from shardwright.sharding.integrations.torchrec import load_torchrec
from shardwright.sharding.kernels.auto import resolve_kernel
from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.sharding.optim.combined import CombinedOptimizer
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.weights.dense import dense_parameters
from shardwright.trainer import optim
from shardwright.trainer.catalogue import load_task_spec, task_module
from shardwright.trainer.data.sampler import Sampler
from shardwright.trainer.job import table_optimizers
from shardwright.trainer.loader import Loader
from shardwright.trainer.planning import describe_cluster, plan_for
from shardwright.trainer.runtime import devices
from shardwright.trainer.runtime.compiling import check_compiler, compiled
from shardwright.trainer.runtime.dense_sync import DenseGradSync
from shardwright.trainer.runtime.mesh import replica_mesh
from shardwright.trainer.runtime.precision import DTYPES, allow_tf32
from shardwright.trainer.runtime.streams import CopyAndPrefetchStreams, CopyStream, OneStream
from shardwright.trainer.tasks.protocol import Task
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.trainer import Trainer


def build_trainer(
    config: Config, comm: Communicator, spec: TaskSpec | None = None
) -> tuple[Trainer, Plan]:
    """Collective. A plan that does not fit is refused before any table is allocated."""
    spec = spec or load_task_spec(config)
    task: Task[Any] = task_module(config, "task").build_task(config, spec, comm)
    plan = _plan(config, spec, comm)

    if config.train.compile:
        check_compiler(comm)
    allow_tf32(config.train.tf32)
    devices.seed(comm, config.seed)
    with comm.raising_on_all_ranks():
        model = task.build_model()
        _check_stated_sizes(model, spec)
    _cast_and_move(model, config.train, comm.device)
    mesh = replica_mesh(config.cluster, comm)
    table_optims = _shard(model, config, plan, comm, mesh)
    task.initialise(model)
    if config.train.uses_fsdp(plan.group_size):
        from shardwright.trainer.runtime.fsdp import shard_dense  # slow to import

        shard_dense(model, task.dense_blocks(model), comm, mesh)

    dense = _remaining_parameters(model, table_optims)
    dense_sync = DenseGradSync(compiled(model) if config.train.compile else model, dense, comm)
    dense_optim = optim.dense_optimizer(config.optim.dense, task.parameter_groups(dense))
    optimizer = CombinedOptimizer([*table_optims, dense_optim])
    train = config.train
    sampler = Sampler(spec.train_rows, train.batch_size, config.seed, train.shuffle, spec.by_blocks)
    streams = _streams(train, plan, comm.device)
    trainer = Trainer(
        config=train,
        task=task,
        model=model,
        dense_sync=dense_sync,
        optimizer=optimizer,
        scheduler=optim.Scheduler(optimizer, config.optim.schedule, total_steps(config, sampler)),
        scaler=torch.amp.GradScaler(comm.device.type, enabled=train.precision == "fp16"),
        sampler=sampler,
        eval_rows=spec.eval_rows,
        validation_rows=spec.validation_rows,
        comm=comm,
        loader=Loader(task, comm, train.accumulation_steps, rows_built_at_once(spec.tables)),
        streams=streams,
        prefetches=_prefetch_pays(plan, _shard_group(model, comm), streams),
    )
    return trainer, plan


def _check_stated_sizes(model: nn.Module, spec: TaskSpec) -> None:
    """The plan was made from them, so they must be the model's."""
    if spec.stated_by is None:
        return
    _, tables = find_tables(model, exclude=(), world_size=1)
    stated = {table.name: [table.rows, table.dim] for table in spec.tables}
    actual = {table.name: list(table.weight.shape) for table in tables}
    differences = [
        f"table '{name}' is {actual.get(name, 'absent')}, not {stated.get(name, 'absent')}"
        for name in actual | stated
        if actual.get(name) != stated.get(name)
    ]
    parameters = sum(p.numel() for p in model.parameters()) - sum(t.weight.numel() for t in tables)
    if parameters != spec.dense.parameters:
        differences.append(f"it has {parameters:,} dense parameters, not {spec.dense.parameters:,}")
    if differences:
        raise ShardwrightError(
            f"{spec.stated_by} does not describe the model: {listing(differences, 3)}. Correct it, "
            "or remove it to have the model traced."
        )


def _plan(config: Config, spec: TaskSpec, comm: Communicator) -> Plan:
    """For these ranks, and for the kernels that they will use. Collective."""
    if config.runtime == "native":
        kernel = resolve_kernel(config.kernel, [DTYPES[config.train.table_precision]], comm)
        if kernel == "portable":
            config = replace(config, kernel="portable")
    config = _without_other_hardware(config, comm)
    cluster = describe_cluster(config, comm.size, detect_cluster(comm))
    return plan_on_first_rank(comm, lambda: plan_for(config, spec, cluster))


def _without_other_hardware(config: Config, comm: Communicator) -> Config:
    """A CPU's memory and a GPU's are counted differently, so a run plans for the kind it is on."""
    settings = config.cluster
    described = load_hardware(settings.hardware, settings.device).device
    if (described == "cpu") == (settings.device == "cpu"):
        return config
    if comm.rank == 0:
        print(
            f"warning: cluster.hardware={settings.hardware} is ignored: it describes {described} "
            f"ranks, and cluster.device is {settings.device}.",
            file=sys.stderr,
        )
    return replace(config, cluster=replace(settings, hardware=None))


def _streams(config: Train, plan: Plan, device: torch.device) -> OneStream:
    if not config.streams or device.type == "cpu":
        return OneStream()
    if _has_cache(plan):  # its prefetch touches the cache, which the main stream is using
        return CopyStream(device)
    return CopyAndPrefetchStreams(device)


def _prefetch_pays(plan: Plan, comm: Communicator, streams: OneStream) -> bool:
    """It does for cached tables, between CPU hosts, and on a stream of its own.

    Through shared memory nothing travels meanwhile. Collective.
    """
    # All ranks must decide alike, though one shard group may span hosts where another does not.
    (asynchronous,) = comm.whole.on_any_rank([comm.asynchronous])
    between_hosts = asynchronous and comm.device.type == "cpu"
    return between_hosts or _has_cache(plan) or isinstance(streams, CopyAndPrefetchStreams)


def _shard_group(model: nn.Module, comm: Communicator) -> Communicator:
    """The ranks that a lookup's ids and vectors pass between."""
    return next((parameter.table.comm for parameter in table_parameters(model).values()), comm)


def _has_cache(plan: Plan) -> bool:
    return any(table.cache_rows for table in plan.tables)


def _remaining_parameters(model: nn.Module, table_optims: list[Optimizer]) -> list[nn.Parameter]:
    """The dense parameters that no table optimizer updates."""
    updated: set[int] = set()
    for optimizer in table_optims:
        for group in optimizer.param_groups:
            updated.update(id(parameter) for parameter in group["params"])
    return [parameter for parameter in dense_parameters(model) if id(parameter) not in updated]


def _shard(
    model: nn.Module, config: Config, plan: Plan, comm: Communicator, mesh: DeviceMesh | None
) -> list[Optimizer]:
    """Shard the tables under the chosen runtime, and return their optimizers."""
    optimizers = table_optimizers(config, [table.name for table in plan.tables])
    if config.runtime == "native":
        exchange_dtype = DTYPES[config.train.exchange_precision]
        shard(
            model,
            optimizer=optimizers,
            plan=plan,
            kernel=config.kernel,
            exchange_dtype=exchange_dtype,
            disk_dir=config.cluster.disk_dir,
            process_group=comm.group if mesh is None else None,
            mesh=mesh,
        )
        return [get_fused_optimizers(model)]
    load_torchrec()
    from shardwright.sharding.integrations.torchrec.runtime import TorchRecBags

    assert isinstance(model.embeddings, EmbeddingBagCollection)
    bags = TorchRecBags(model.embeddings, plan, optimizers[plan.tables[0].name], comm)
    model.add_module("embeddings", bags)
    torch_private.hide_from_ddp(model, (name for name, _ in bags.named_parameters("embeddings")))
    return [get_fused_optimizers(model), *bags.replicated_optimizers()]


def total_steps(config: Config, sampler: Sampler) -> int:
    return config.train.max_steps or config.train.epochs * sampler.steps_per_epoch


def _cast_and_move(model: nn.Module, config: Train, device: torch.device) -> None:
    """Give all weights their precision, and move those that are not on the meta device."""
    _, tables = discover(model)
    table_weights = {id(table.weight) for table in tables}
    for parameter in model.parameters():
        is_table = id(parameter) in table_weights
        precision = config.table_precision if is_table else config.dense_precision
        dtype = DTYPES[precision] if parameter.is_floating_point() else parameter.dtype
        target_device = parameter.device if parameter.is_meta else device
        parameter.data = parameter.data.to(target_device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
