"""Every public method and property of a sharded model and its tensors works, or raises by name.

The calls are made in the pool's workers, so that a crash fails one test and not the whole run.
"""

import copy
import inspect
import io
import pickle
import re
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

import shardwright as sw
from tests.support.marks import slow
from tests.support.reference import assert_same_state

ADAGRAD = sw.TableOptimizer("adagrad", lr=0.1)
IDS = torch.tensor([[1, 2], [5, 0]])
SHAPE = (6, 6)  # square, so that matrix functions get as far as the values


def plain_model():
    torch.manual_seed(0)
    return nn.ModuleDict({"words": nn.EmbeddingBag(*SHAPE), "head": nn.Linear(6, 1)})


def sharded_model():
    model = sw.shard(plain_model(), optimizer=ADAGRAD, sharding="row_wise")
    model["words"](IDS).sum().backward()
    return model


TENSORS = {
    "weight": lambda model: model["words"].weight,
    "state_dict": lambda model: model.state_dict()["words.weight"],
    "gradient": lambda model: model["words"].weight.grad,
    "optimizer": lambda model: sw.get_fused_optimizers(model).state[model["words"].weight]["sum"],
}


def public_names(kind):
    """With the operators and protocols that `kind` defines, but not those of every object."""
    of_classes = {*dir(object), "__annotations__", "__dict__", "__weakref__", "__setstate__"}
    hooks = {"__torch_function__", "__torch_dispatch__"}
    return [
        name for name in dir(kind) if not re.match("_[^_]", name) and name not in of_classes | hooks
    ]


def tensor_arguments():
    """Each method of Tensor takes at least one of these lists."""
    matrix, index = torch.eye(6), torch.tensor([0])
    indices = torch.zeros(SHAPE, dtype=torch.int64)
    return [
        *[(), (0,), (1,), (0, 1), (1, 0, 1), (0, 0, 1), (6, 6), ((6, 6), (6, 1)), (0, (2, 3))],
        *[(matrix,), (matrix, matrix), (matrix, 0), (matrix, 0, 0), (matrix[0],), (indices,)],
        *[(0, index), (0, index, matrix[:1]), (0, indices, matrix), (0, index, 1.0)],
        *[(0, indices, matrix, "sum"), (0, index, matrix[:1], "mean"), ((index,), matrix[:1])],
        *[(matrix > 0,), (matrix > 0, matrix), (matrix, (6, 6), (6, 1)), ([1, 1],), ({},)],
        *[(abs,), (matrix, max), (matrix, matrix, max), (torch.float64,), (Tensor,), ("meta",)],
    ]


def touch(result):
    """Read whatever memory `result` offers."""
    if isinstance(result, torch.UntypedStorage | torch.TypedStorage):
        result.clone()
    elif type(result).__name__ == "PyCapsule" and "dltensor" in repr(result):
        torch.from_dlpack(result).clone()
    elif type(result) is Tensor and result.layout == torch.strided:
        result.clone()
    else:
        repr(result)


def outcome(work, *arguments):
    try:
        touch(work(*arguments))
    except Exception as error:
        return error
    return None


KEYWORDS = {"to_empty": {"device": "cpu"}, "compile": {"backend": "eager"}}


def use(subject, name, *arguments):
    value = getattr(subject, name)
    return value(*arguments, **KEYWORDS.get(name, {})) if inspect.isroutine(value) else value


def go_through_tensor(rank, size, kind):
    """Where the sharded tensor raises without naming its table, so must a plain one."""
    model = sharded_model()
    unnamed, refused = {}, set()
    for name in public_names(Tensor):
        for arguments in tensor_arguments():
            tensor = TENSORS[kind](model)
            plain = torch.ones(SHAPE, requires_grad=tensor.requires_grad)
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                error = outcome(use, tensor, name, *arguments)
                if error is not None and "table 'words'" in str(error):
                    refused.add(name)
                    break
                if error is not None and outcome(use, plain, name, *arguments) is None:
                    unnamed[name] = repr(error)
        model["words"].weight.requires_grad_()
        model["words"].weight.grad.requires_grad_(False)
    assert not unnamed, unnamed
    assert refused >= {"share_memory_", "untyped_storage", "numpy", "set_", "tolist", "cumsum"}
    assert len(refused) > 250

    model.load_state_dict(plain_model().state_dict())
    torch.testing.assert_close(model["words"](IDS), plain_model()["words"](IDS))


@pytest.mark.parametrize("kind", ["weight", "gradient", slow("state_dict"), slow("optimizer")])
def test_every_method_of_a_tensor(pool, kind):
    pool.run(1, go_through_tensor, kind)


# Ways to a tensor's memory that are no method of it.
ROUTES = {
    "an argument of map_": lambda t: torch.ones(SHAPE).map_(t, max),
    "an argument of map2_": lambda t: torch.ones(SHAPE).map2_(torch.ones(SHAPE), t, max),
    "an argument of set_": lambda t: torch.ones(SHAPE).set_(t),
    "assigned to data": lambda t: setattr(torch.ones(SHAPE), "data", t),
    "its data assigned": lambda t: setattr(t, "data", torch.ones(SHAPE)),
    "out=": lambda t: torch.ones(SHAPE, out=t),
    "from_dlpack": torch.from_dlpack,
    "NumPy": np.asarray,
    "NumPy's from_dlpack": np.from_dlpack,
    "pickle": pickle.dumps,
    "torch.save": lambda t: torch.save(t, io.BytesIO()),
    "copy": copy.copy,
}


def go_through_routes(rank, size):
    model = sharded_model()
    for kind, tensor_of in TENSORS.items():
        for name, route in ROUTES.items():
            with torch.no_grad():
                error = outcome(route, tensor_of(model).detach())
            assert "table 'words'" in str(error), (kind, name, error)
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):  # it calls no hook
            to_dlpack(tensor_of(model))


def test_other_routes_to_memory_raise_by_name(pool):
    pool.run(1, go_through_routes)


def ignore(*arguments, **keywords):
    return None


def module_arguments(name, module):
    if "hook" in name:
        return [(ignore,)]
    state = plain_model().state_dict()
    if not isinstance(module, nn.ModuleDict):
        state = {"weight": state["words.weight"]}
    return {
        "__call__": [(IDS,)],
        "__getattr__": [("weight",), ("words",)],
        "add_module": [("more", nn.ReLU())],
        "apply": [(ignore,)],
        "forward": [(IDS,)],
        "get_buffer": [("weight",)],
        "get_parameter": [("weight",), ("words.weight",)],
        "get_submodule": [("",)],
        "load_state_dict": [(state,), (state, True, True)],
        "register_buffer": [("more", torch.ones(1))],
        "register_module": [("more", nn.ReLU())],
        "register_parameter": [("more", nn.Parameter(torch.ones(1))), ("weight", None)],
        "set_extra_state": [(None,)],
        "set_submodule": [("head", nn.Linear(6, 1))],
        "to": [("cpu",), ("meta",), (torch.float64,), (torch.ones(1),)],
        "type": [(torch.float32,), (torch.float64,)],
    }.get(name, [()])


def go_through_module(rank, size):
    """A call raises by name, or does what it does to the plain model."""
    refused = set()
    for path in ("", "words"):
        for name in public_names(nn.Module):
            if getattr(getattr(nn.Module, name), "__module__", "").startswith("transformers"):
                continue  # it adds a method to nn.Module once a process has built one of its models
            for arguments in module_arguments(name, plain_model().get_submodule(path)):
                model, plain = sharded_model(), plain_model()
                modules = model.get_submodule(path), plain.get_submodule(path)
                errors = [outcome(use, module, name, *arguments) for module in modules]
                assert not isinstance(errors[1], TypeError), f"give {name} its arguments"
                if isinstance(errors[0], sw.ShardwrightError):
                    refused.add(name)
                    plain = plain_model()
                else:
                    assert type(errors[0]) is type(errors[1]), (name, errors)
                    assert_same_state(sw.full_state_dict(model), plain.state_dict(), atol=0)
                torch.testing.assert_close(model["words"].forward(IDS), plain["words"].forward(IDS))
    assert refused == {
        *("bfloat16", "double", "half", "to", "to_empty", "type"),
        *("load_state_dict", "register_parameter", "share_memory"),
    }, refused


def test_every_method_of_a_module(pool):
    pool.run(1, go_through_module)
