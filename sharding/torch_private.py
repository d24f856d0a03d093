"""Every private PyTorch API that we use. tests/sharding/test_libraries.py fails if one changes."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import nn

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


def no_torch_functions() -> AbstractContextManager[None]:
    """Within this, torch functions call no `__torch_function__`, of a subclass or of a mode."""
    return torch._C.DisableTorchFunction()


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Have a DistributedDataParallel around `module` leave these parameters alone."""
    hidden = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names}
    vars(module)["_ddp_params_and_buffers_to_ignore"] = sorted(hidden)


def foreach(name: str) -> Callable[..., Any]:
    """The multi-tensor form of the op `name`."""
    return cast(Callable[..., Any], getattr(torch, f"_foreach_{name}"))


def cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    """Whether this CPU has fast matrix products in bf16 or fp16."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def collective_timeout(group: Any) -> float:
    """The seconds that the CPU backend of a process group waits for a collective."""
    return float(group._get_backend(torch.device("cpu")).options._timeout.total_seconds())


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


def will_run(node: Any) -> bool:
    """Whether the backward pass under way will reach this node of the graph."""
    return bool(torch._C._will_engine_execute_node(node))


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the wrapper that torch.compile puts around a module."""
    return "_orig_mod" in module._modules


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
