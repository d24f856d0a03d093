"""Every private PyTorch API that we use. tests/sharding/test_libraries.py fails if one changes."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_T = TypeVar("_T", bound=torch.Tensor)

unscale_and_check: Callable[..., None] = torch._amp_foreach_non_finite_check_and_unscale_


def wrapper_tensor(
    cls: type[_T], shape: Iterable[int], dtype: torch.dtype, device: torch.device
) -> _T:
    """A tensor of class `cls` that has a shape but no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)


def forbid_data_access(tensor: torch.Tensor) -> None:
    """Have torch's C++ raise wherever it would take a writable pointer to `tensor`'s values."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def before_data_assignment(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Call `check(a, b)` before any `a.data = b` with a wrapper tensor, while the result lives.

    The assignment calls no hook of `b`, but does dispatch an op that compares the two tensors.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    key = torch._C.DispatchKey.PythonTLSSnapshot  # the first key, and plain tensors lack it

    def kernel(keys: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
        check(target, source)
        with no_torch_functions():
            return op.redispatch(keys.remove(key), target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key.name, with_keyset=True)
    return library


def plain_torch_functions() -> AbstractContextManager[None]:
    """Within this, torch functions do not call a subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def subclass_torch_functions() -> AbstractContextManager[None]:
    """Within this, torch functions call a subclass's `__torch_function__` again."""
    return torch._C._EnableTorchFunction()


def no_torch_functions() -> AbstractContextManager[None]:
    """Within this, torch functions call no `__torch_function__`, of a subclass or of a mode."""
    return torch._C.DisableTorchFunction()


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Have a DistributedDataParallel around `module` leave these parameters alone.

    The wrapper of torch.compile passes the list on, but gives the parameters' names a prefix.
    """
    hidden = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    for name in names:
        hidden.update((name, f"_orig_mod.{name}"))
    vars(module)["_ddp_params_and_buffers_to_ignore"] = sorted(hidden)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The very tensor that holds a DTensor's part on this rank. `to_local` may give a view."""
    return cast(torch.Tensor, dtensor._local_tensor)


class DispatchMode(TorchDispatchMode):
    """Within it, `__torch_dispatch__` sees every op below autograd, also those of backward."""


def leaves(value: Any) -> list[Any]:
    """What nested lists, tuples and dicts hold."""
    return torch.utils._pytree.tree_leaves(value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same nested lists, tuples and dicts, with `function` applied to what they hold."""
    return torch.utils._pytree.tree_map(function, value)


def foreach(name: str) -> Callable[..., Any]:
    """The multi-tensor form of the op `name`."""
    return cast(Callable[..., Any], getattr(torch, f"_foreach_{name}"))


def cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    """Whether this CPU has fast matrix products in bf16 or fp16."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def collective_timeout(group: Any, device: torch.device) -> float:
    """The seconds that a process group's backend for `device` waits for a collective."""
    options = getattr(group._get_backend(device), "options", None)
    timeout = getattr(options, "_timeout", None) or torch.distributed.default_pg_timeout
    return float(timeout.total_seconds())


def gloo_backend(group: Any, name: str, timeout: float) -> Any:
    """New gloo connections among the ranks of `group`. Collective over those ranks alone.

    `new_group` would need all ranks of the job, or all to have made equally many groups.
    """
    store = torch.distributed.PrefixStore(name, group.get_group_store())
    return torch.distributed.ProcessGroupGloo(
        store, group.rank(), group.size(), timedelta(seconds=timeout)
    )


def group_among(ranks: list[int], like: Any) -> Any:
    """The process group of `ranks`, in that order, with the backend and timeout of `like`.

    Collective over those ranks alone, the first time. See `gloo_backend` on `new_group`.
    """
    c10d: Any = torch.distributed.distributed_c10d
    name = f"shardwright-{hashlib.sha256(repr(ranks).encode()).hexdigest()}"
    for group, its_name in c10d._world.pg_names.items():
        if its_name == name:
            return group
    world = c10d._get_default_group()
    backend, _ = c10d._world.pg_map[like]
    _, store = c10d._world.pg_map[world]
    timeout = timedelta(seconds=collective_timeout(like, like._device_types[0]))
    # With a bound device, NCCL would split the default communicator, for which all ranks must come.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks), ranks.index(world.rank()), ranks, backend, store, name, timeout=timeout
        )
    finally:
        world.bound_device_id = bound_device
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def backward_pass_id() -> int:
    """A number that tells the backward pass under way from all others in this process."""
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the backward pass under way, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: torch.Tensor) -> int:
    """A count that rises with each in-place change that torch makes to the tensor."""
    return tensor._version


def updated_in_backward(parameter: torch.Tensor) -> bool:
    """Whether the parameter is marked as TorchRec marks its fused tables."""
    return hasattr(parameter, "_in_backward_optimizers")


def has_hooks(weight: torch.Tensor) -> bool:
    """Whether anything waits for the gradient of `weight`."""
    hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return bool(hooks) or updated_in_backward(weight)


def has_call_hooks(module: nn.Module) -> bool:
    """Whether anything waits for the forward or backward pass of `module`."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether anything waits for the forward or backward pass of every module."""
    return bool(nn.modules.module._has_any_global_hook())


def will_run(node: Any) -> bool:
    """Whether the backward pass under way will reach this node of the graph."""
    return bool(torch._C._will_engine_execute_node(node))


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the wrapper that torch.compile puts around a module."""
    return "_orig_mod" in module._modules


def disable_compiler(function: Callable[..., Any], reason: str) -> None:
    """Do to `function` what `torch.compiler.disable` does, but in place and with no import.

    The attributes stop the compiler from inlining a call. The strategy stops it from compiling
    the function's own frame, and any frame below. That is set on the innermost function, since
    a decorator such as `torch.no_grad()` has one code object for all that it wraps.
    """
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    code = inspect.unwrap(function).__code__
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def without_compile_guards(kind: type[torch.optim.Optimizer]) -> Any:
    """A subclass of `kind` without the torch.compile guards, which spend seconds on imports.

    The guards import the compiler at their first use.
    """
    guarded = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")
    methods = {
        name: inspect.unwrap(getattr(torch.optim.Optimizer, name))
        for name in guarded
        if getattr(kind, name) is getattr(torch.optim.Optimizer, name)
    }
    methods["step"] = torch.no_grad()(inspect.unwrap(kind.step))
    return type(kind.__name__, (kind,), methods)


def _checkpointer_frame(*functions: str) -> FrameType | None:
    """The checkpointer tells a tensor or an optimizer nothing of what it does, and has no hooks."""
    return _running_frame(*functions) if "torch.distributed.checkpoint" in sys.modules else None


def _running_frame(*functions: str) -> FrameType | None:
    """The innermost running call of one of these functions of torch.distributed."""
    frame = inspect.currentframe()
    while frame is not None:
        named = frame.f_code.co_name in functions
        if named and frame.f_globals["__name__"].startswith("torch.distributed."):
            break
        frame = frame.f_back
    return frame


def is_fully_sharding() -> bool:
    """Whether `fully_shard` is cutting a parameter into parts, which are to replace it."""
    return _running_frame("_init_sharded_param") is not None


def state_dict_options() -> Any:
    """The `StateDictOptions` of the `get_state_dict` or `set_state_dict` under way, or None."""
    frame = _checkpointer_frame(
        "_get_model_state_dict", "_get_optim_state_dict", "_load_optim_state_dict"
    )
    return frame.f_locals["info"] if frame else None


def is_initialising_optimizer() -> bool:
    """Whether `init_optimizer_state` is running. It passes over an optimizer that has any state."""
    return _checkpointer_frame("_init_optim_state") is not None


def init_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Have an optimizer make its state by a step at a rate of 0, as `get_state_dict` does."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    _init_optim_state(optimizer)


def is_staging() -> bool:
    """Whether `dcp.async_save` is making the tensors that it will copy a state dict into."""
    return _checkpointer_frame("_offload_tensor", "_create_cpu_state_dict") is not None


def is_saving_safetensors() -> bool:
    """Whether a `dcp.save` is under way whose writer keeps only a rank's last chunk of a tensor."""
    frame = _checkpointer_frame("_save_state_dict")
    kind = frame and getattr(frame.f_locals["storage_writer"], "serialization_format", None)
    return getattr(kind, "value", None) == "safetensors"
