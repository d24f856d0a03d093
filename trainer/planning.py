"""From the config to a plan. The dry run and the trainer share this."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from shardwright.conf.schema import Config
from shardwright.documents import read_text
from shardwright.errors import NoFitError, ShardwrightError
from shardwright.host import host_memory
from shardwright.planner.make_plan import adopt_plan, find_plan, make_plan
from shardwright.planner.plan import Plan
from shardwright.planner.remedies import fits, smallest_world_size
from shardwright.planner.specs.cluster import ACCELERATOR_RESERVE, Cluster, usable_host_memory
from shardwright.planner.specs.hardware import load_hardware
from shardwright.planner.specs.job import Job
from shardwright.trainer.job import describe_job
from shardwright.trainer.tasks.spec import TaskSpec


def describe_cluster(config: Config, world_size: int, detected: Cluster | None = None) -> Cluster:
    """What the config leaves open is as `detected`, or as the hardware or this host has it."""
    settings = config.cluster
    hardware = load_hardware(settings.hardware, settings.device)
    per_host = settings.ranks_per_host or (detected or hardware).ranks_per_host or world_size
    per_host = min(per_host, world_size)
    memory = settings.memory_per_rank
    if memory is None:
        if detected:
            memory = detected.memory
        else:
            memory = (hardware.memory_bytes or host_memory() // per_host,)
    if len(memory) not in (1, world_size):
        raise ShardwrightError(
            f"cluster.memory_per_rank lists {len(memory)} sizes, for {world_size} ranks"
        )
    host = 0
    reserve = 0.0
    if hardware.device != "cpu":
        reserve = ACCELERATOR_RESERVE
        share = hardware.host_memory_bytes or host_memory() // per_host
        found = detected.host_memory if detected else 0
        host = settings.host_memory_per_rank or found or usable_host_memory(share)
    cluster = Cluster(
        memory=memory * (world_size // len(memory)),
        ranks_per_host=per_host,
        hardware=hardware,
        disk=settings.disk_per_rank or 0,
        host_memory=host,
        nccl=settings.backend != "gloo" and (detected is None or detected.nccl),
        reserve=reserve if settings.reserve is None else settings.reserve,
    )
    if world_size % settings.replicas:
        raise ShardwrightError(
            f"cluster.replicas={settings.replicas} must divide the world size, {world_size}"
        )
    return cluster.in_replicas(settings.replicas)


def world_size_of(config: Config, get_spec: Callable[[], TaskSpec]) -> int:
    """For a job that torchrun has not started. `auto` is the smallest that fits."""
    requested = config.cluster.world_size
    replicas = config.cluster.replicas
    if isinstance(requested, int):
        return requested
    if saved := saved_plan(config):
        return saved.world_size
    if requested is None:
        memory = config.cluster.memory_per_rank
        return len(memory) if memory else replicas
    spec = get_spec()
    may_spill = config.cluster.disk_per_rank or config.cluster.host_memory_per_rank

    def at(group_size: int) -> tuple[Job, Cluster]:
        size = group_size * replicas
        return describe_job(config, spec, size), describe_cluster(config, size)

    smallest = smallest_world_size(at, _has_plan if may_spill else _fits_unspilled)
    if smallest is None and not may_spill and describe_cluster(config, replicas).accelerated:
        smallest = smallest_world_size(at, _has_plan)  # with tables in host memory after all
    if smallest is None:
        try:  # planning for the least size says what does not fit
            plan_for(config, spec, describe_cluster(config, replicas))
        except ShardwrightError as error:
            raise NoFitError(
                f"cluster.world_size=auto finds no size that fits. As it is, {error}"
            ) from None
    return (smallest or 1) * replicas


def _has_plan(job: Job, cluster: Cluster) -> bool:
    return find_plan(job, cluster) is not None


def _fits_unspilled(job: Job, cluster: Cluster) -> bool:
    """Whether it fits with no table behind a cache but those that are constrained to be."""
    if not cluster.accelerated and not any(table.tier for table in job.tables):
        return fits(job, cluster)
    tables = (replace(table, backing=table.tier or "device") for table in job.tables)
    return _has_plan(replace(job, tables=tuple(tables)), cluster)


def saved_plan(config: Config) -> Plan | None:
    if config.planner.plan is None:
        return None
    text = read_text(config.planner.plan, "planner.plan")
    try:
        return Plan.from_json(text)
    except ShardwrightError as error:
        raise ShardwrightError(f"planner.plan: {config.planner.plan}: {error}") from None


def plan_for(config: Config, spec: TaskSpec, cluster: Cluster) -> Plan:
    job = describe_job(config, spec, cluster.all_ranks)
    if saved := saved_plan(config):
        return adopt_plan(job, cluster, saved)
    return make_plan(job, cluster, lambda: _lighter_jobs(config, spec, cluster.all_ranks))


def _lighter_jobs(config: Config, spec: TaskSpec, world_size: int) -> dict[str, Job]:
    """Variants of the job that need less memory, by the overrides that give them."""
    train = config.train
    optim = config.optim
    planner = config.planner
    changes = {"planner.sharding=auto": replace(config, planner=replace(planner, sharding="auto"))}
    for name in ("rowwise_adagrad", "sgd"):
        changes[f"optim.tables.name={name}"] = replace(
            config, optim=replace(optim, tables=replace(optim.tables, name=name))
        )
    passes = 8 * train.accumulation_steps
    changes[f"train.accumulation_steps={passes}"] = replace(
        config, train=replace(train, accumulation_steps=passes)
    )
    changes["train.exchange_precision=bf16"] = replace(
        config, train=replace(train, exchange_precision="bf16")
    )
    all_bf16 = replace(train, precision="bf16", dense_precision="bf16")
    changes["train.precision=bf16 train.dense_precision=bf16"] = replace(config, train=all_bf16)
    if world_size > config.cluster.replicas and not train.compile:
        changes["train.fsdp=true"] = replace(config, train=replace(train, fsdp=True))
    jobs = {}
    for overrides, changed in changes.items():
        with contextlib.suppress(ShardwrightError):  # the change clashes with another setting
            if changed != config:
                jobs[overrides] = describe_job(changed, spec, world_size)
    return jobs
