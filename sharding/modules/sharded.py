"""What a sharded form is, and those of torch's embedding modules.

`shard` changes a module's class in place, to one of these, so hooks, attributes and other
references to the module stay valid.
"""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.features import Features, KeyOrder
from shardwright.sharding.lookup.lookup import Options
from shardwright.sharding.lookup.pooled import PooledLookup
from shardwright.sharding.lookup.sequence import SequenceLookup
from shardwright.sharding.modules.bag_reader import BagReader
from shardwright.sharding.modules.jagged import as_ids
from shardwright.sharding.tables.keyed_state import assign_keyed
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.module_weights import ModuleWeights
from shardwright.sharding.weights.parameter import TableParameter, copy_parameters

Leaf = nn.Embedding | nn.EmbeddingBag


class TableUse(NamedTuple):
    """How a module reads one table."""

    leaf: Leaf  # the module that holds the weight
    name: str | None  # the name that a collection gives it
    features: int = 1
    ids_per_sample: float | None = None
    dynamic: Dynamic | None = None
    in_own_collection: bool = False  # one of ours, which can keep it behind a cache


class Sharded:
    """What `shard` asks of a sharded form: the class that takes the place of `replaces`."""

    replaces: ClassVar[type[nn.Module]]

    @staticmethod
    def uses(module: Any) -> Iterator[TableUse]:
        """The tables of an unsharded module. Raises for an option that cannot be honoured."""
        raise NotImplementedError

    def connect(self, path: str, options: Options) -> None:
        """Build the module's lookup, once the weights are sharded."""
        raise NotImplementedError

    def _attach(self, path: str, options: Options) -> None:
        """`connect`, noting what that adds to the module, which a copy must make for itself."""
        before = set(vars(self))
        self.connect(path, options)
        self._attachment = path, options, vars(self).keys() - before

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Collective. The copy's tables share their buffers, as the module's do."""
        module = cast(nn.Module, self)
        tables = [p for p in module.parameters() if isinstance(p, TableParameter)]
        copy_parameters([table for table in tables if id(table) not in memo], memo)
        path, options, added = self._attachment
        state = {key: value for key, value in module.__getstate__().items() if key not in added}
        del state["_attachment"]
        clone = memo[id(self)] = type(self).__new__(type(self))
        cast(nn.Module, clone).__setstate__(copy.deepcopy(state, memo))
        clone._attach(path, options)
        return clone

    def init_weights(self, uninitialised: set[Table]) -> None:
        """Initialise those of the module's tables that are in `uninitialised`. Collective."""
        raise NotImplementedError


def parameter_of(leaf: nn.Module) -> TableParameter:
    """The weight of an Embedding or EmbeddingBag that has been sharded."""
    return cast(TableParameter, leaf.weight)


class _ShardedLeaf(Sharded, nn.Module):
    """What the sharded Embedding and EmbeddingBag have in common."""

    padding_idx: int | None

    @staticmethod
    def uses(module: Leaf) -> Iterator[TableUse]:
        has_hooks = torch_private.has_hooks(module.weight)
        unsupported = {
            "max_norm": module.max_norm is not None,
            "scale_grad_by_freq": module.scale_grad_by_freq,
            "mode='max'": getattr(module, "mode", None) == "max",
            "a parametrised weight": "weight" not in dict(module.named_parameters(recurse=False)),
            "a gradient hook or apply_optimizer_in_backward": has_hooks,
            "dtype float16 (use bfloat16)": module.weight.dtype == torch.float16,
        }
        for option, present in unsupported.items():
            if present:
                raise ShardwrightError(f"{option} is not supported on a sharded table")
        yield TableUse(module, name=None)

    def init_weights(self, uninitialised: set[Table]) -> None:
        if parameter_of(self).table in uninitialised:
            cast(Leaf, self).reset_parameters()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not self.weight:
            raise ShardwrightError(
                "the weight of a sharded table cannot be replaced: use load_state_dict, or set or "
                "tie it before shard()"
            )
        super().register_parameter(name, param)

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            table = parameter_of(self).table
            table.assign(self.padding_idx, torch.zeros(1, table.dim, device=table.comm.device))

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        if metadata.get("assign_to_params_buffers"):
            raise ShardwrightError("load_state_dict(assign=True) would replace a sharded table")
        table = parameter_of(self).table
        if table.dynamic and f"{prefix}keys" in state:
            assign_keyed(table, state.pop(f"{prefix}keys"), state[f"{prefix}weight"])
            state[f"{prefix}weight"] = self.weight  # loaded above: this makes the copy a no-op
        super()._load_from_state_dict(state, prefix, metadata, *args)


class ShardedEmbedding(_ShardedLeaf, nn.Embedding):
    replaces = nn.Embedding

    def connect(self, path: str, options: Options) -> None:
        self._one_key = KeyOrder([0], 1, self.weight.device)
        source = ModuleWeights([parameter_of(self)])
        self._lookup = SequenceLookup(
            path, source, options, padding=self.padding_idx, gradients_wait=True
        )

    @runs_eagerly
    def forward(self, input: Tensor) -> Tensor:
        """Ids of any shape [...] give vectors [..., dim]. Collective."""
        (vectors,) = self._lookup(lambda: self._read(input), training=self.training)
        return vectors.view(*input.shape, self.embedding_dim)

    def _read(self, input: Tensor) -> Features:
        ids = as_ids(input).view(-1)
        return Features(ids, ids.new_full((1, 1), len(ids)), None, self._one_key)


class ShardedEmbeddingBag(_ShardedLeaf, nn.EmbeddingBag):
    replaces = nn.EmbeddingBag

    def connect(self, path: str, options: Options) -> None:
        self._reader = BagReader(self.weight.device)
        source = ModuleWeights([parameter_of(self)])
        self._lookup = PooledLookup(
            path, source, [self.mode == "mean"], options, gradients_wait=True
        )

    @runs_eagerly
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Ids [bags, bag size], or [ids] with `offsets`, give [bags, dim]. Collective."""
        wait = self._lookup.start(
            lambda: self._reader(self, input, offsets, per_sample_weights), training=self.training
        )
        return wait().to(self._lookup.tables[0].dtype)
