"""Loading a checkpoint of TorchRec's DistributedModelParallel. It does not need TorchRec."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.weights.stock_checkpoint import refuse_dynamic
from shardwright.sharding.weights.tensor import ShardedTensor

_COUNTERS = ("step", "squared_norm")


class TorchRecLoadPlanner(DefaultLoadPlanner):
    """Lets `dcp.load` fill a sharded model and its optimizers from a checkpoint of TorchRec's.

    >>> model_state, optimizer_state = get_state_dict(model, optimizer)
    >>> state = {"model": model_state, "optimizer": optimizer_state}
    >>> dcp.load(state, checkpoint_id=folder, planner=sw.TorchRecLoadPlanner())
    >>> set_state_dict(
    ...     model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state
    ... )

    The keys of `state` are those that it was saved under. Rates and other settings stay as they
    are. `dcp.load` unpickles the folder's .metadata, so give it only a folder that you trust.
    """

    def create_local_plan(self) -> LoadPlan:
        if any(
            "param_groups." in key and "param_groups" not in p for key, p in self.mappings.items()
        ):
            raise ShardwrightError(
                "TorchRec's optimizer state is nested: leave out flatten_optimizer_state_dict"
            )
        self._row_sums: dict[str, _RowSums] = {}
        self._plain_owners = {  # the parameters that have dense state, and so are no tables
            key.rpartition(".")[0]
            for key, value in self.state_dict.items()
            if not isinstance(value, ShardedTensor) and self.mappings[key][-1] not in _COUNTERS
        }
        wanted = {}
        for key, value in self.state_dict.items():
            if "param_groups" in self.mappings[key] or self._is_unsaved_counter(key):
                continue
            if isinstance(value, ShardedTensor) and value.field != "weight":
                key, value = self._saved_state(key, value)
            wanted[key] = value
        self.state_dict = wanted
        return super().create_local_plan()

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        if read_item.dest_index.fqn in self._row_sums:
            self._row_sums[read_item.dest_index.fqn].commit(read_item)

    @property
    def _stored(self) -> dict[str, Any]:
        assert self.metadata is not None
        return self.metadata.state_dict_metadata

    def _is_unsaved_counter(self, key: str) -> bool:
        """Fused tables save no count of steps. Rules that need one are refused by their state."""
        owner, _, name = key.rpartition(".")
        if name not in _COUNTERS or key in self._stored:
            return False
        return owner not in self._plain_owners

    def _saved_state(self, key: str, state: ShardedTensor) -> tuple[str, Any]:
        """The key under which a table's `state` was saved, and what to load it into."""
        refuse_dynamic(state.table)
        if key in self._stored:  # TorchRec leaves a data-parallel table to the dense optimizer
            return key, state
        parameter = str(self.mappings[key][-2])  # as in "sparse.embedding_bags.users.weight"
        table_name = parameter.removesuffix(".weight").rpartition(".")[2]
        saved_key = f"{key.rpartition('.')[0]}.{table_name}.momentum1"
        if state.field != "sum" or saved_key not in self._stored:
            raise ShardwrightError(
                f"the checkpoint has no state '{state.field}' for table '{state.table.name}'. Of "
                "TorchRec's fused optimizers, Adagrad and row-wise Adagrad load into fp32 tables "
                "with the same rule. A table that was data-parallel needs the dense optimizer's "
                "rule. Otherwise, load the model alone."
            )
        shape = self._stored[saved_key].size
        rows, width = state.shape
        if shape == state.shape:
            return saved_key, state
        if len(shape) != 1 or width != 1 or shape[0] % rows:
            raise ShardwrightError(
                f"table '{state.table.name}' has {state.table.rule} state of {list(state.shape)}, "
                f"but the checkpoint's is {list(shape)}. Give it the rows and the rule that it had."
            )
        shares = self._column_shares(parameter, state, blocks=shape[0] // rows)
        self._row_sums[saved_key] = _RowSums(state, shares)
        return saved_key, self._row_sums[saved_key]

    def _column_shares(self, parameter: str, state: ShardedTensor, blocks: int) -> list[float]:
        """The share of the table's columns in each of the `blocks` that TorchRec cut it into."""
        if blocks == 1:
            return [1.0]
        table = state.table
        for key, stored in self._stored.items():
            is_weight = isinstance(stored, TensorStorageMetadata) and key.endswith(parameter)
            if is_weight and stored.size == (table.rows, table.dim):
                columns = sorted({(chunk.offsets[1], chunk.sizes[1]) for chunk in stored.chunks})
                if len(columns) == blocks:
                    return [width / table.dim for _, width in columns]
        raise ShardwrightError(
            f"the checkpoint has row-wise state for {blocks} x {table.rows:,} rows of table "
            f"'{table.name}', but no weights of its shape that are split into {blocks} by columns"
        )


class _RowSums(Tensor):
    """Takes TorchRec's row-wise Adagrad state, [column blocks x rows], for ours, [rows, 1].

    Each block of columns has its own mean of squared gradients. Ours is the mean over the whole
    row, and so is the mean of theirs, weighted by the blocks' `shares` of the columns.
    """

    def __new__(cls, state: ShardedTensor, shares: list[float]) -> Self:
        shape = (len(shares) * state.shape[0],)
        return torch_private.wrapper_tensor(cls, shape, state.dtype, torch.device("cpu"))

    def __init__(self, state: ShardedTensor, shares: list[float]) -> None:
        self._state = state
        self._shares = torch.tensor(shares, dtype=state.dtype, device="cpu")
        self._placements = list(state.local_shards)
        self._sums = [  # for each local shard: [column blocks, shard rows]
            self._shares.new_zeros(len(shares), placement.height) for placement in self._placements
        ]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(func)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        rows = self._state.shape[0]
        return [
            ChunkStorageMetadata(
                torch.Size([block * rows + placement.rows[0]]), torch.Size([placement.height])
            )
            for placement in self._placements
            for block in range(len(self._shares))
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        shard, block = self._position(index)
        return self._sums[shard][block]

    def commit(self, item: ReadItem) -> None:
        """Pass on the rows that have just been read. Their last block completes them."""
        shard, _ = self._position(item.dest_index)
        top = item.dest_offsets[0]
        sums = self._shares @ self._sums[shard][:, top : top + item.lengths[0]]
        self._state.write_shard(self._placements[shard], top, 0, sums.unsqueeze(1))

    def _position(self, index: MetadataIndex) -> tuple[int, int]:
        """The numbers of a chunk's local shard and of its block of columns."""
        assert index.index is not None
        return divmod(index.index, len(self._shares))
