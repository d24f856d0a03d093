"""Device, backend, threads, seeding and barrier: settled here and nowhere else, for any vendor."""

import contextlib
import os
import secrets
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright.conf.schema import ClusterConfig
from shardwright.errors import ShardwrightError, counted
from shardwright.host import own_cores
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.randomness import mix_one


def open_store() -> dist.Store:
    """The job's key-value store, apart from whatever an earlier attempt left in it."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    # Restart counts differ between hosts, so rank 0 names the attempt. It answers under each
    # rank's fresh token, which no stale key can match.
    token = secrets.token_hex(8)
    if rank == 0:
        _answer_other_ranks(store, token, world_size, store.timeout)
    else:
        store.set(f"shardwright/hello/{rank}", token)
        token = store.get(f"shardwright/answer/{token}").decode()
        store.add(f"shardwright/{token}/present", 1)
    return dist.PrefixStore(f"shardwright/{token}", store)


def _answer_other_ranks(
    store: dist.Store, attempt: str, world_size: int, timeout: timedelta
) -> None:
    """On rank 0: answer each rank's token with the attempt's name, until all ranks have it."""
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"shardwright/{attempt}/present", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise ShardwrightError(f"not all of the {world_size} ranks have started")
        for token in store.multi_get([f"shardwright/hello/{r}" for r in range(1, world_size)]):
            store.set(f"shardwright/answer/{token.decode()}", attempt)
        time.sleep(0.01)


def join(config: ClusterConfig, store: dist.Store | None) -> Communicator:
    """Choose the device and start the process group. With no store, this process trains alone."""
    device = choose_device(config)
    torch.set_num_threads(config.threads_per_rank or _threads())
    if store is None:
        rank = 0
        world_size = 1
        os.environ.setdefault("LOCAL_WORLD_SIZE", "1")  # TorchRec complains of its absence
    else:
        rank = int(os.environ["RANK"])
        world_size = int(os.environ["WORLD_SIZE"])
        if config.world_size not in (None, "auto", world_size):
            raise ShardwrightError(
                f"cluster.world_size is {config.world_size}, but torchrun started {world_size}"
            )
    backend = config.backend or dist.get_default_backend_for_device(device)
    if not dist.is_backend_available(backend):
        raise ShardwrightError(f"cluster.backend: this build of torch has no '{backend}'")
    if backend == "gloo":
        let_threads_finish()
    dist.init_process_group(
        backend,
        store=store or dist.HashStore(),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=config.timeout_seconds),
    )
    return Communicator(device)


def seed(comm: Communicator, *keys: int) -> None:
    """Seed torch's generators, on the CPU and on the device, from these numbers."""
    value = mix_one(*keys)
    torch.default_generator.manual_seed(value)  # torch.manual_seed takes a hundred times longer
    if comm.device.type != "cpu":
        torch.get_device_module(comm.device).manual_seed(value)


def leave() -> None:
    """Wait until no rank needs this one."""
    if dist.get_world_size() == 1:
        return  # NCCL would start, and take device memory, for this call alone
    on_nccl = dist.get_backend() == "nccl"  # which warns unless it is told the card
    dist.barrier(device_ids=[torch.accelerator.current_device_index()] if on_nccl else None)


def let_threads_finish() -> None:
    """Keep gloo's threads, which start next and inherit this, from pre-empting each other.

    Its socket thread otherwise wakes, takes the core from the thread that holds the lock it needs,
    and spins for a whole time slice. With no spare core that costs milliseconds a collective.
    """
    if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def choose_device(config: ClusterConfig) -> torch.device:
    """This rank's device, which becomes the current one. Over gloo, ranks may share a card."""
    kind = config.device
    if kind == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        available = f"cpu and {accelerator.type}" if accelerator else "cpu alone"
        raise ShardwrightError(
            f"cluster.device is {kind}, but torch finds {available} on this host"
        )
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.accelerator.device_count()
    if max(local_ranks, local_rank + 1) > count and config.backend != "gloo":
        raise ShardwrightError(
            f"this host has {counted(count, f'{kind} device')}, and more ranks than that. Start "
            "fewer, or set cluster.backend=gloo, over which ranks can share a device."
        )
    index = local_rank % count
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _threads() -> int:
    """An equal share of the cores, unless OMP_NUM_THREADS was set by other than torchrun."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit() and (int(requested) > 1 or local_ranks == 1):
        return max(1, int(requested))
    return own_cores()
