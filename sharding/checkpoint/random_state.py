"""A rank's random generators in a checkpoint: the CPU's, and that of its accelerator."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator


def accelerator_of(tensors: Iterable[Tensor], comm: Communicator) -> torch.device | None:
    """This rank's accelerator: that of `comm`, or else of a tensor."""
    devices = [comm.device, *(tensor.device for tensor in tensors)]
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def random_states(rank: int, device: torch.device | None) -> dict[str, Tensor]:
    """Each generator's state, as bytes on the CPU, by its key in the checkpoint."""
    states = {_key(rank): torch.get_rng_state()}
    if device is not None:
        states[_key(rank, device)] = torch.get_device_module(device).get_rng_state(device)
    return states


def random_state_setters(
    rank: int, device: torch.device | None
) -> dict[str, Callable[[Tensor], object]]:
    """For each key of `random_states`, the function that gives the generator that state."""
    setters: dict[str, Callable[[Tensor], object]] = {_key(rank): torch.set_rng_state}
    if device is not None:
        set_state = torch.get_device_module(device).set_rng_state
        setters[_key(rank, device)] = partial(set_state, device=device)
    return setters


def _key(rank: int, accelerator: torch.device | None = None) -> str:
    """It has no device index, since the rank may come back on another card."""
    return f"/random/{rank}/{accelerator.type}" if accelerator else f"/random/{rank}"
