"""Makes the pretend device this process's accelerator, for torch, its collectives and Triton."""

import functools
import os
import warnings
from importlib.util import find_spec
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

from tests.support.pretend import ops, streams
from tests.support.pretend.allocator import allocator
from tests.support.pretend.counting import note_launch, note_wait
from tests.support.pretend.memory import NAME, as_host, on_device

CARD_BYTES = 80 * 2**30
CARDS = 8


class _DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Event = streams.RecordedEvent
    Stream = streams.Stream
    stream = staticmethod(streams.stream)
    current_stream = staticmethod(streams.current_stream)

    def device_count(self):
        return CARDS

    def get_device_name(self, device=None):
        return "Pretend card"

    def get_device_properties(self, device=None):
        return SimpleNamespace(uuid="the pretend card")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        ops.generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device=None):
        return ops.generator.get_state()

    def set_rng_state(self, state, device=None):
        ops.generator.set_state(state)


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    torch.autograd.set_multithreading_enabled(False)
    warnings.filterwarnings("ignore", "kernel=auto uses the portable kernels")
    _become_accelerator()
    _allow_moving_data()
    torch.Tensor.record_stream = streams.record_stream
    _carry_collectives()
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        _interpret_triton()
    return ops.register(), _carry_ddp(), _allow_autocast()  # the cache keeps them alive


def _become_accelerator():
    """All ranks take their card to be number 0."""
    vars(torch.accelerator).update(
        current_accelerator=lambda check_available=False: torch.device(NAME),
        is_available=lambda: True,
        device_count=lambda: CARDS,
        current_device_index=lambda: 0,
        set_device_index=lambda index: None,
        synchronize=lambda device=None: note_wait("synchronize"),
        get_memory_info=lambda device=None: (CARD_BYTES - allocator.reserved, CARD_BYTES),
        memory_allocated=lambda device=None: allocator.allocated,
        memory_reserved=lambda device=None: allocator.reserved,
        max_memory_allocated=lambda device=None: allocator.peak,
        max_memory_reserved=lambda device=None: allocator.reserved,
        reset_peak_memory_stats=lambda device=None: allocator.reset_peak(),
        empty_cache=allocator.empty_cache,
        current_stream=streams.current_stream,
    )


def _allow_moving_data():
    """`tensor.data = other` moves a tensor between the CPU and CUDA, but to no other backend."""
    plain = torch._C.TensorBase.data

    def assign(tensor, data):
        if on_device(tensor) == on_device(data):
            plain.__set__(tensor, data)
        elif isinstance(tensor, torch.nn.Parameter):
            torch.utils.swap_tensors(tensor, torch.nn.Parameter(data, tensor.requires_grad))
        else:
            torch.utils.swap_tensors(tensor, data)

    torch.Tensor.data = property(plain.__get__, assign)


def carried(collective):
    """Device tensors travel over gloo, if NCCL would take them."""

    def call(*args, **kwargs):
        tensors = list(filter(on_device, (*args, *kwargs.values())))
        for tensor in tensors:
            assert tensor.is_contiguous(), "NCCL takes contiguous tensors"
            assert tensor.dtype != torch.int16, "NCCL has no int16"
        streams.note_op(tensors)
        return collective(*map(as_host, args), **{k: as_host(v) for k, v in kwargs.items()})

    return call


def _carry_collectives():
    for name in ("all_to_all_single", "all_reduce", "broadcast"):
        setattr(dist, name, carried(getattr(dist, name)))
    dist.get_default_backend_for_device = lambda device: "gloo"
    get_backend = dist.ProcessGroup._get_backend
    dist.ProcessGroup._get_backend = lambda group, device: get_backend(group, torch.device("cpu"))


def _carry_ddp():
    """DistributedDataParallel calls its collectives from C++. Returns the library of kernels."""

    def carried(op, tensors, *args, **kwargs):
        _, work = op(*tree_map(as_host, (tensors, *args)), **kwargs)
        dist.Work.unbox(work).wait()
        done = torch.futures.Future()
        done.set_result(tensors)
        return tensors, torch._C._distributed_c10d._create_work_from_future(done).boxed()

    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are replaced
        for name in ("allgather_", "allreduce_", "broadcast_"):
            op = getattr(torch.ops.c10d, name).default
            library.impl(name, functools.partial(carried, op), "PrivateUse1")
    return library


def _allow_autocast():
    """Only products are narrowed, and norms widened. Returns the libraries of kernels."""

    def cast(op, dtype, *args, **kwargs):
        dtype = dtype or torch.get_autocast_dtype(NAME)
        args = [a.to(dtype) if on_device(a) and a.is_floating_point() else a for a in args]
        with torch.autocast(NAME, enabled=False):
            return op(*args, **kwargs)

    others, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    dtypes = {"linear": None, "scaled_dot_product_attention": None, "layer_norm": torch.float32}
    for name, dtype in dtypes.items():
        op = getattr(torch.ops.aten, name).default
        listed.impl(name, functools.partial(cast, op, dtype), "AutocastPrivateUse1")
    return others, listed


def _borrowed(value):
    """As `as_host`, but it keeps no memory alive: the interpreter leaves its inputs in cycles."""
    alias = as_host(value)
    if alias is not value:
        alias.untyped_storage().owner = None
    return alias


def _interpret_triton():
    """A program is one launch, and takes only device tensors."""
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        tensors = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        assert all(map(on_device, tensors)), f"{executor.fn.__name__} got a CPU tensor"
        note_launch(executor.fn.__name__)
        with streams.noting_program(tensors, as_host):
            on_host = {name: _borrowed(value) for name, value in kwargs.items()}
        interpret(executor, *map(_borrowed, args), **on_host)

    GridExecutor.__call__ = launch
