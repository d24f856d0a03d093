"""What FSDP2 needs of the pretend device: storages that shrink and grow, and two collectives."""

import functools
import weakref

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param

from tests.support.pretend.allocator import allocator
from tests.support.pretend.backend import carried
from tests.support.pretend.memory import as_host, on_device


@functools.cache
def install():
    free, allocate = _fsdp_param.free_storage, _fsdp_param.alloc_storage
    _fsdp_param.free_storage = lambda t: _free(t) if on_device(t) else free(t)
    _fsdp_param.alloc_storage = lambda t: _allocate(t) if on_device(t) else allocate(t)
    names = ["all_gather_single", "reduce_scatter_single"]
    names += ["all_gather_into_tensor", "reduce_scatter_tensor"]  # in torch 2.11
    for name in filter(functools.partial(hasattr, dist), names):
        setattr(dist, name, carried(getattr(dist, name)))


def _free(tensor):
    """The memory stays, but leaves the books, and holds values that no test expects."""
    tensor.untyped_storage().release()
    as_host(tensor).fill_(torch.nan)


def _allocate(tensor):
    storage = tensor.untyped_storage()
    if not storage.release.alive:
        block = allocator.allocate(storage.nbytes())
        storage.release = weakref.finalize(storage, allocator.free, block)
