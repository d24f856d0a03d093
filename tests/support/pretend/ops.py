"""Runs torch's ops for the pretend device, by CUDA's rules on devices and on waiting."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.pretend.counting import calling_line, note_launch, note_wait
from tests.support.pretend.events import start_download
from tests.support.pretend.memory import CPU_KEYS, as_device, as_host, on_device
from tests.support.pretend.streams import note_op

aten = torch.ops.aten
generator = torch.Generator()  # the device's own

# The host must learn a value, or the size of the result.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_consecutive", "unique_dim"),
}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold")
# Other backends get these as a loop or a stub, where CUDA has one launch.
_SINGLE_LAUNCHES = ("abs", "native_layer_norm", "native_layer_norm_backward")


def _check(name, args, kwargs):
    """Refuse CPU tensors but for scalars and indexes, and note what would make the host wait."""
    indexes = [i for i in args[1] if i is not None] if name in _INDEXING else []
    for index in indexes:
        if not on_device(index) or index.dtype == torch.bool:
            note_wait("an index from the host, or a mask")
    for tensor in tree_leaves((args, kwargs)):
        stray = isinstance(tensor, torch.Tensor) and tensor.dim() and not on_device(tensor)
        if stray and not any(tensor is index for index in indexes):
            raise RuntimeError(f"{name} got tensors on two devices, at {calling_line()}")
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        note_wait(name)


@contextmanager
def _drawing_on_device():
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


def _written(op, args, kwargs):
    """The device tensors that the op changes in place."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    return list(filter(on_device, tree_leaves(changed))) if changed else []


def run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    _check(name, args, kwargs)
    if name != "_local_scalar_dense":
        note_launch(name)
    aliases = {id(t): (t, as_host(t)) for t in tree_leaves((args, kwargs)) if on_device(t)}
    note_op([tensor for tensor, _ in aliases.values()], _written(op, args, kwargs))

    def lowered(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return aliases[id(value)][1] if id(value) in aliases else value

    draws = torch.Tag.nondeterministic_seeded in op.tags
    if "bitwise" in name or "shift" in name:  # Python's numbers arrive where tensors are declared
        op = op.overloadpacket
    with torch.autocast("cpu", enabled=False), _drawing_on_device() if draws else nullcontext():
        results = op(*tree_map(lowered, args), **tree_map(lowered, kwargs))
    originals = {}
    for tensor, alias in aliases.values():
        originals[id(alias)] = tensor
        if alias.shape != tensor.shape:  # the op has resized its `out`
            as_device(alias, tensor)
    return tree_map(lambda r: originals[id(r)] if id(r) in originals else as_device(r), results)


def _empty(size, dtype=None, **options):
    return as_device(torch.empty(size, dtype=dtype, device="cpu"))


def _empty_strided(size, stride, dtype=None, **options):
    return as_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _resize(tensor, size, memory_format=None):
    if tuple(size) != tensor.shape:
        as_device(torch.empty(size, dtype=tensor.dtype, device="cpu"), tensor)
    return tensor


def _copy(source, target, non_blocking=False):
    note_op(list(filter(on_device, (source, target))), [target] if on_device(target) else [])
    if source.numel():
        if on_device(source) and on_device(target):
            note_launch("copy_")
        elif non_blocking and on_device(target):
            note_launch("upload")
        elif non_blocking:
            note_launch("download")
            start_download(as_host(source), target)
            return target
        else:
            note_wait("upload" if on_device(target) else "download")
    as_host(target).copy_(as_host(source))
    return target


def register():
    """Returns the libraries, whose kernels last as long as they do."""
    everything, special = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run, "PrivateUse1")
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "_copy_from": _copy,
        "_copy_from_and_resize": lambda source, target: _copy(
            source, _resize(target, source.shape)
        ),
    }
    for name in _VIEWS:
        kernels[name] = partial(getattr(aten, name).default.redispatch, CPU_KEYS)
    for qualified in torch._C._dispatch_get_all_op_names():
        name = qualified.removeprefix("aten::")
        base, _, overload = name.partition(".")
        multi_tensor = base.startswith("_foreach_") and not overload.endswith("out")
        if name != qualified and (multi_tensor or name in _SINGLE_LAUNCHES):
            kernels[name] = partial(run, getattr(getattr(aten, base), overload or "default"))
    for name, kernel in kernels.items():
        special.impl(name, kernel, "PrivateUse1")
    return everything, special
