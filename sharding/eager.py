"""Keeps `torch.compile` out of the code that works on sharded tables.

A lookup exchanges messages whose sizes depend on the ids, and keeps gradients outside autograd, so
no graph can hold it. The compiler ends its graph at such a call, runs the call as it is, and begins
another graph after it. Nothing here imports the compiler, or adds to the cost of a call.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from shardwright.sharding import torch_private

_Target = TypeVar("_Target", bound=Callable[..., Any])

# The compiler quotes this when `fullgraph=True` forbids the graph break.
_REASON = (
    "a sharded table exchanges messages whose sizes depend on the ids, which no graph can hold. "
    "Compile without fullgraph=True, or compile the dense submodules alone"
)


def runs_eagerly(target: _Target) -> _Target:
    """Decorator: never compile this function, or this class's own methods, or what they call.

    Whatever compiled code can reach needs it: a module's call, a weight's ops, an autograd
    function's backward, and an optimizer's step.
    """
    members = vars(target).values() if isinstance(target, type) else [target]
    for member in members:
        for function in _functions_of(member):
            torch_private.disable_compiler(function, _REASON)
    return target


def _functions_of(member: object) -> list[Callable[..., Any]]:
    """The Python functions behind a method or a property. Other members of a class have none."""
    candidates = [member]
    if isinstance(member, classmethod | staticmethod):
        candidates = [member.__func__]
    elif isinstance(member, property):
        candidates = [member.fget, member.fset]
    return [candidate for candidate in candidates if inspect.isfunction(candidate)]
