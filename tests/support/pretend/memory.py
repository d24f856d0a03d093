"""The same bytes as a tensor on the CPU and as one on the pretend device."""

import weakref

import torch

from tests.support.pretend.allocator import allocator
from tests.support.pretend.streams import note_allocation

NAME = "pretend"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _point(target, source):
    """Make `target` a view of `source`'s memory, whatever their devices. Returns its storage."""
    memory = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), target.device, memory.nbytes()
    )
    storage.owner = memory
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(
        CPU_KEYS, target, storage, source.storage_offset(), source.shape, source.stride()
    )
    return storage


def as_host(value):
    """A CPU tensor over the memory of a device tensor. Anything else is returned as it is."""
    if not on_device(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    _point(alias, value)
    return alias


def as_device(value, target=None):
    """Hand a new CPU tensor's memory to the device, in a new tensor or in `target`."""
    if not isinstance(value, torch.Tensor):
        return value
    nbytes = value.untyped_storage().nbytes()
    if not nbytes:  # torch takes a null pointer for a tensor without storage
        value = value.new_empty(1).as_strided(value.shape, value.stride())
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), value.dtype)
    storage = _point(target, value)
    storage.release = weakref.finalize(storage, allocator.free, allocator.allocate(nbytes))
    note_allocation(storage)
    return target
