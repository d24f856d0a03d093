"""Reading and writing rows by their numbers."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.weights.rules.in_place import refuse_if_recorded, update
from shardwright.sharding.weights.rules.operands import on_plain_tensors
from shardwright.sharding.weights.rules.views import (
    adds_an_axis,
    index_by_axis,
    is_basic,
    sliced,
    with_more_axes,
)
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, rule
from shardwright.sharding.weights.tiles import Tiles, all_of, pieces_by_rank


@rule("__getitem__")
def _get(call: Call) -> Any:
    tensor, index = call.args
    if tensor is not call.subject:
        return NotImplemented
    if tensor.dim() < 2 and not is_basic(index):
        return NotImplemented
    if adds_an_axis(index):
        return _get_with_new_axes(call)
    indexes = index_by_axis(tensor, index)
    if all(map(is_basic, indexes)):
        return sliced(tensor, indexes)
    rows, columns = indexes
    if not is_basic(columns) or isinstance(rows, StoragelessTensor):
        tensor.refuse("an index of columns, or of single values,", "Index whole rows first.")
    return _take_rows(tensor, _row_numbers(tensor, rows))[..., columns]


def _get_with_new_axes(call: Call) -> Any:
    """As in `w[None, :n]` or `w[ids, None]`. Only the values that the index selects are fetched."""
    tensor, index = call.args
    indexes = index if isinstance(index, tuple) else (index,)
    selected = _get(replace(call, args=(tensor, tuple(i for i in indexes if i is not None))))
    on_host = tuple(i.to("cpu") if isinstance(i, Tensor) else i for i in indexes)
    shape = torch.empty((), device="cpu").expand(tensor.shape)[on_host].shape
    if not isinstance(selected, StoragelessTensor):
        return selected.reshape(shape)
    return with_more_axes(Call("reshape", Tensor.reshape, (selected, shape), {}))


@rule("embedding")
def _embedding(call: Call) -> Any:
    if call.function is not F.embedding or call.argument(1, "weight") is not call.subject:
        return NotImplemented
    for option in ("max_norm", "scale_grad_by_freq"):
        if call.kwargs.get(option):
            call.subject.refuse(f"F.embedding with {option}")
    padding = call.kwargs.get("padding_idx")
    if padding is not None:
        padding = range(len(call.subject))[padding]
    return _take_rows(call.subject, call.argument(0, "input"), padding)


@rule("embedding_bag")
def _embedding_bag(call: Call) -> Any:
    """Each id's row is fetched, and then pooled here."""
    if call.function is not F.embedding_bag or call.argument(1, "weight") is not call.subject:
        return NotImplemented
    for option in ("max_norm", "scale_grad_by_freq", "padding_idx"):
        if call.kwargs.get(option) is not None and call.kwargs[option] is not False:
            call.subject.refuse(f"F.embedding_bag with {option}", "Call an nn.EmbeddingBag.")
    ids = call.args[0]
    rows = _take_rows(call.subject, ids.reshape(-1))
    positions = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view(ids.shape)
    options: dict[str, Any] = call.kwargs | {"sparse": False}
    return F.embedding_bag(positions, rows, **options)


@rule("index_select")
def _index_select(call: Call) -> Any:
    if call.args[0] is not call.subject or call.argument(1, "dim") not in (0, -2):
        return NotImplemented
    return _take_rows(call.subject, call.argument(2, "index").view(-1))


def _row_numbers(tensor: StoragelessTensor, given: Any) -> Tensor:
    """From a mask, or from numbers that may count from the end."""
    index = torch.as_tensor(given, device=tensor.device)
    if index.dtype != torch.bool:
        return torch.where(index < 0, index + len(tensor), index) if index.numel() else index.long()
    if index.shape != tensor.shape[:1]:
        tensor.refuse(
            f"a mask of {list(index.shape)}", f"Give one of [{len(tensor)}], for the rows."
        )
    return index.nonzero().view(-1)


def _take_rows(tensor: StoragelessTensor, ids: Tensor, padding: int | None = None) -> Tensor:
    """[..., width], for each rank's own `ids` [...]. Row `padding` gets no gradient. Collective."""
    looked_up = tensor.look_up(ids, padding)
    if looked_up is not None:
        return looked_up
    rows = _fetch_rows(tensor.tiles(), ids.reshape(-1).long()).view(*ids.shape, tensor.shape[1])
    if padding is None:
        return rows
    return torch.where((ids == padding).unsqueeze(-1), rows.detach(), rows)


def _check_range(ids: Tensor, height: int, name: str) -> None:
    outside = ids[(ids < 0) | (ids >= height)]
    if len(outside):
        raise ShardwrightError(
            f"id {int(outside[0])} is out of range for {height} rows from table '{name}'"
        )


def _fetch_rows(tiles: Tiles, ids: Tensor) -> Tensor:
    """[ids, width]. Every rank learns all ids, so a bad one raises on all."""
    layout = tiles.layout
    comm, _ = tiles.agree("indexing values")
    distinct, order = torch.unique(ids, return_inverse=True)
    all_ids = comm.whole.all_gather(distinct)
    _check_range(torch.cat(all_ids), layout.shape[0], tiles.name)
    ids_by_rank = all_ids[comm.members]
    cuts = ids.new_tensor(layout.row_cuts)
    # For each rank: where its ids reach each cut. They are in ascending order.
    edges = [
        dict(zip(layout.row_cuts, torch.searchsorted(own, cuts).tolist(), strict=True))
        for own in ids_by_rank
    ]

    outgoing: list[list[Tensor]] = [[] for _ in ids_by_rank]
    for tile in layout.local_tiles:
        top, bottom = tile.rows
        wanted = [own[at[top] : at[bottom]] for own, at in zip(ids_by_rank, edges, strict=True)]
        rows = tiles.parts[tile][torch.cat(wanted) - top].split(list(map(len, wanted)))
        for to_rank, own_rows in zip(outgoing, rows, strict=True):
            to_rank.append(own_rows)
    at = edges[comm.rank]
    sizes = [
        [(at[tile.rows[1]] - at[tile.rows[0]]) * tile.width for tile in owned]
        for owned in layout.tiles_by_rank
    ]
    arrived = tiles.exchange(comm, outgoing, list(map(sum, sizes)))
    if not len(arrived):
        return arrived.view(len(ids), layout.shape[1])
    pieces = pieces_by_rank(arrived, sizes)
    stripes = [
        torch.cat([next(pieces[tile.rank]).view(-1, tile.width) for tile in stripe], 1)
        for stripe in layout.stripes
    ]
    return torch.cat(stripes)[order]


@rule("__setitem__")
def _set(call: Call) -> Any:
    tensor, index, value = call.args
    if not isinstance(tensor, StoragelessTensor):
        return on_plain_tensors(call)
    if isinstance(index, Tensor) and index.shape == tensor.shape and index.dtype == torch.bool:
        update(Call("masked_fill_", Tensor.masked_fill_, (tensor, index, value), {}))
        return None
    indexes = index_by_axis(tensor, index)
    if not isinstance(value, Tensor):
        value = torch.as_tensor(value, dtype=tensor.dtype)
    if all(map(is_basic, indexes)):
        update(Call("copy_", Tensor.copy_, (sliced(tensor, indexes), value), {}))
        return None
    if tensor.dim() < 2 or not isinstance(indexes[1], slice):
        tensor.refuse("writing to an index of columns", "Index rows, and slice columns.")
    target = sliced(tensor, [slice(None), indexes[1]])
    ids = _row_numbers(tensor, indexes[0])
    value = value.gathered() if isinstance(value, StoragelessTensor) else value
    rows = value.to(tensor.dtype).expand(*ids.shape, target.shape[1]).reshape(-1, target.shape[1])
    _write_rows(Call("index_copy_", Tensor.index_copy_, (target, 0, ids.view(-1), rows), {}))
    return None


@rule("index_copy_", "index_add_", "index_fill_")
def _write_rows(call: Call) -> Any:
    """Collective: an owner writes its rows for all, so all ranks must give the same arguments."""
    if len(call.args) != 4 or call.args[0] is not call.subject or call.args[1] not in (0, -2):
        return NotImplemented
    refuse_if_recorded(call)
    target, _, ids, source = call.args
    source = source.gathered() if isinstance(source, StoragelessTensor) else source
    source = source.detach() if isinstance(source, Tensor) else source
    layout = replace(target.tile_layout, comm=target.table.all_ranks)  # replicas must agree too
    no_tiles = Tiles(target.table.name, layout, {}, torch.empty(0, 0, device="cpu"))
    no_tiles.noting(call.name, ids, source, call.kwargs).agree("writing rows")
    _check_range(ids, len(target), target.table.name)
    has_rows = isinstance(source, Tensor) and source.dim() > 0
    if has_rows and source.shape != (len(ids), target.shape[1]):
        target.refuse(
            f"{call.name} from {list(source.shape)}", f"Give {[len(ids), target.shape[1]]}."
        )
    for window, values in target.writable(all_of(target.shape)):
        top, bottom = window.rows
        here = (ids >= top) & (ids < bottom)
        own = source
        if has_rows:
            own = source[here.to(source.device), slice(*window.columns)].to(values.device)
        call.function(values, 0, (ids[here] - top).to(values.device), own, **call.kwargs)
    return target
