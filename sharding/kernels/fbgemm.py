"""FBGEMM's table-batched CPU kernels, through its raw ops.

Unlike its modules, the raw ops take any width, work on our memory, and update only when called.
They trust their ids, so the caller must have checked them.
"""

import functools
import logging
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwright.sharding.kernels.bags import Bags, BagsGradient, Lanes
from shardwright.sharding.tables.table import Shard

# Values of FBGEMM's enums.
_SUM_POOLING = 0
_FP32_OUTPUT = 0
_ON_HOST = 3


@functools.cache
def load_failure() -> str | None:
    """Why FBGEMM cannot be loaded, or None once it is."""
    level = logging.root.manager.disable
    handlers = list(logging.root.handlers)
    logging.disable(logging.ERROR)  # it logs pages before it raises, and configures the root logger
    try:
        import fbgemm_gpu  # noqa: F401
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers
    return None


@dataclass(frozen=True)
class _Layout:
    """The lanes, in the arrays that the ops take."""

    weight_offsets: Tensor
    state_offsets: Tensor
    column_edges: Tensor
    row_edges: Tensor  # neighbouring lanes with an equal entry are taken to share a table
    placements: Tensor


_layouts: WeakKeyDictionary[Lanes, _Layout] = WeakKeyDictionary()


def _layout(lanes: Lanes) -> _Layout:
    if lanes not in _layouts:
        row_edges = [0, *accumulate(len(shard.weight) for shard in lanes.of_shard)]
        first_row = dict(zip(lanes.of_shard, row_edges, strict=False))
        state_offsets = [
            shard.views["sum"].offset if "sum" in shard.views else 0 for shard in lanes.shards
        ]
        cpu_tensor = functools.partial(torch.tensor, device="cpu")
        _layouts[lanes] = _Layout(
            weight_offsets=cpu_tensor([shard.views["weight"].offset for shard in lanes.shards]),
            state_offsets=cpu_tensor(state_offsets),
            column_edges=cpu_tensor(lanes.edges, dtype=torch.int32),
            row_edges=cpu_tensor([*(first_row[shard] for shard in lanes.shards), row_edges[-1]]),
            placements=cpu_tensor([_ON_HOST] * len(lanes.shards), dtype=torch.int32),
        )
    return _layouts[lanes]


def pool(bags: Bags) -> Tensor:
    """The weighted sum of each bag of every lane, in one call: [count, all lanes' columns]."""
    lanes = bags.lanes
    layout = _layout(lanes)
    if not len(bags.ids):
        return torch.zeros(bags.count, lanes.edges[-1], dtype=torch.float32, device="cpu")
    pooled: Tensor = torch.ops.fbgemm.split_embedding_codegen_forward_cpu(
        lanes.shards[0].views["weight"].buffer,
        layout.weight_offsets,
        layout.column_edges,
        lanes.edges[-1],
        layout.row_edges,
        bags.ids,
        bags.offsets,
        _SUM_POOLING,
        bags.weights,
        _FP32_OUTPUT,
    )
    return pooled


def update(gradient: BagsGradient, lanes: range, optimizer: str, lr: float, eps: float) -> None:
    """Sum by row and apply the gradient of these lanes, which hold all lanes of their shards."""
    bags = gradient.bags
    layout = _layout(bags.lanes)
    if bags.starts[lanes.start] == bags.starts[lanes.stop]:
        gradient.awaitable.wait()
        return
    shards: list[Shard] = bags.lanes.shards[lanes.start : lanes.stop]
    selected = slice(lanes.start, lanes.stop)
    edges = slice(lanes.start, lanes.stop + 1)
    rate = torch.tensor(lr, dtype=torch.float32, device="cpu")
    optimizer_arguments: tuple[object, ...] = (rate,)
    if optimizer != "sgd":
        state = shards[0].views["sum"].buffer
        optimizer_arguments = (
            state,
            layout.placements[selected],
            layout.state_offsets[selected],
            rate,
            eps,
        )
    backward = getattr(torch.ops.fbgemm, f"split_embedding_backward_codegen_{optimizer}_cpu")
    backward(
        gradient.values,
        shards[0].views["weight"].buffer,
        layout.placements[selected],
        layout.weight_offsets[selected],
        layout.column_edges[edges],
        max(shard.place.width for shard in shards),
        layout.row_edges[edges],
        int(layout.row_edges[-1]).bit_length(),
        bags.ids,
        bags.offsets[lanes.start * bags.count : lanes.stop * bags.count + 1],
        _SUM_POOLING,
        bags.weights,
        False,  # no stochastic rounding
        *optimizer_arguments,
    )
