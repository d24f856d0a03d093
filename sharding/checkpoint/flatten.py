"""A nested state as flat tensors, and JSON for all the rest."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwright.errors import ShardwrightError


def flatten_state(state: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """The JSON for `state`. Its tensors go into `tensors`, under their paths."""
    if isinstance(state, Tensor):
        if tensors.setdefault(path, state) is not state:
            raise ShardwrightError(f"cannot save two tensors under the one path '{path}'")
        return {"tensor": path}
    if isinstance(state, Mapping):
        pairs = [
            [
                flatten_state(key, tensors, path),
                flatten_state(value, tensors, f"{path}/{key}".lstrip("/")),
            ]
            for key, value in state.items()
        ]
        return {"counter" if isinstance(state, Counter) else "dict": pairs}
    if isinstance(state, list | tuple):
        items = [
            flatten_state(value, tensors, f"{path}/{index}") for index, value in enumerate(state)
        ]
        return {"tuple": items} if isinstance(state, tuple) else items
    if state is None or isinstance(state, bool | int | float | str):
        return state
    raise ShardwrightError(
        f"cannot save '{path}', a {type(state).__name__}: a checkpoint holds only tensors, "
        "numbers, text, and lists and dicts of them"
    )


def unflatten_state(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `flatten_state`, given the JSON that it returned as `outline`."""
    if isinstance(outline, list):
        return [unflatten_state(item, tensors) for item in outline]
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[content]
    items = unflatten_state(content, tensors)
    if kind == "tuple":
        return tuple(items)
    if kind == "counter":
        return Counter(dict(items))
    return dict(items)
