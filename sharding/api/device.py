"""The device that `shard` puts a model on."""

import socket
from collections.abc import Collection
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, listing
from shardwright.sharding.comm.communicator import Communicator, default_device


def choose_device(
    model: nn.Module, device: torch.device | str | int | None, group: dist.ProcessGroup | None
) -> torch.device:
    """The device of the tables, given `shard`'s argument. Collective: a bad one raises on all."""
    if device is None:
        devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        return next(devices, None) or default_device(group)
    failure = None
    try:
        chosen = _usable_device(device, group)
    except ShardwrightError as error:
        failure = error
    else:
        if chosen.type != "cpu":
            torch.accelerator.set_device_index(chosen.index)  # NCCL and Triton use the current one
    try:
        comm = Communicator(_meeting_device(group), group).named("the check of shard(device=)")
    except dist.DistBackendError:
        # A rank with a bad device stays on card 0, and NCCL refuses two ranks on one card.
        if failure is None:
            raise
        raise failure from None
    comm.raise_first(failure)
    types = comm.all_gather_json(chosen.type)
    differing = [str(rank) for rank, name in enumerate(types) if name != types[0]]
    if differing:
        raise ShardwrightError(
            f"all ranks must give shard() one type of device, but rank 0 gave {types[0]}, and "
            f"rank {listing(differing)} did not"
        )
    return chosen


def _meeting_device(group: dist.ProcessGroup | None) -> torch.device:
    """Where ranks can talk before they agree on a device: on the CPU, if `group` carries that."""
    if dist.is_initialized() and "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return default_device(group)


def _usable_device(name: torch.device | str | int, group: dist.ProcessGroup | None) -> torch.device:
    """The device as its tensors name it, which is with an index for an accelerator."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ShardwrightError(
            f"device must be like 'cpu', 'cuda' or 'cuda:1', not {name!r:.80}"
        ) from None
    device = torch.device("cpu") if device.type == "cpu" else _accelerator(device)
    if dist.is_initialized() and dist.get_world_size(group) > 1:
        backends = dist.get_backend_config(group)
        usual_backend = dist.get_default_backend_for_device(device)
        if f"{device.type}:" not in backends and usual_backend not in backends:
            raise ShardwrightError(
                f"device={device} needs a process group that carries its tensors, and this one has "
                f"{backends}. Give init_process_group the backend '{usual_backend}'."
            )
    return device


def _accelerator(device: torch.device) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        found = "only the CPU" if accelerator is None else f"the CPU and {accelerator.type}"
        raise ShardwrightError(f"device={device} cannot hold tables: torch finds {found} here")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    count = torch.accelerator.device_count()
    if index >= count:
        raise ShardwrightError(
            f"device={device} does not exist: this host shows {device.type}:0 to "
            f"{device.type}:{count - 1}. Number a rank's device by its LOCAL_RANK."
        )
    return torch.device(device.type, index)


def cpu_tensors(model: nn.Module) -> list[Tensor]:
    """The parameters and buffers of `model` that are on the CPU."""
    return [tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_cpu]


def move_from_cpu(model: nn.Module, device: torch.device, staying: Collection[Tensor]) -> None:
    """Move the model's tensors on the CPU to `device`, in place, so that ties between them last."""
    if device.type == "cpu":
        return
    staying_ids = {id(tensor) for tensor in staying}
    for tensor in cpu_tensors(model):
        if id(tensor) not in staying_ids:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(device)
            if gradient is not None:
                tensor.grad = gradient.to(device)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants its weights in one block


def device_identity(device: torch.device) -> str:
    """Equal where ranks share a device. A scheduler may show each rank its own as number 0."""
    if device.type == "cpu":
        return socket.gethostname()
    return str(torch.get_device_module(device).get_device_properties(device).uuid)
