"""The dense layers that make a query from vectors. An export copies this file: keep it to torch."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Tower(nn.Module):
    """Adds an MLP's output to vectors [n, dim], if it has `hidden` layers, and normalises them."""

    def __init__(self, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        widths = [dim, *hidden, dim] if hidden else []
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        if hidden:  # it starts as the identity
            for parameter in self.layers[-1].parameters():
                nn.init.zeros_(parameter)

    def forward(self, vectors: Tensor) -> Tensor:
        values = vectors
        for number, layer in enumerate(self.layers):
            values = layer(values.relu() if number else values)
        return F.normalize((vectors + values if self.layers else vectors).float(), dim=1)


class QueryTower(nn.Module):
    """The user's side of a two-tower model."""

    def __init__(
        self, dim: int, hidden: Sequence[int], temperature: float, init_std: float
    ) -> None:
        super().__init__()
        self.history = nn.Linear(dim, dim)
        nn.init.eye_(self.history.weight)
        nn.init.normal_(self.history.bias, std=init_std / 10)  # the query of a user without ids
        self.tower = Tower(dim, hidden)
        self.temperature = temperature

    def forward(self, users: Tensor, histories: Tensor) -> Tensor:
        """Queries from the users' vectors and the means of their items'. All are [users, dim]."""
        queries: Tensor = self.tower(users + self.history(histories))
        return queries / self.temperature


class _Norm(nn.LayerNorm):
    """Computes in fp32, also with bf16 weights."""

    def forward(self, values: Tensor) -> Tensor:
        weight, bias = self.weight.float(), self.bias.float()
        return F.layer_norm(values.float(), self.normalized_shape, weight, bias, self.eps)


class _Block(nn.Module):
    """A transformer's layer, with its norms first."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = _Norm(dim)
        self.attention_in = nn.Linear(dim, 3 * dim)
        self.attention_out = nn.Linear(dim, dim)
        self.feed_forward_norm = _Norm(dim)
        self.feed_forward_in = nn.Linear(dim, 4 * dim)
        self.feed_forward_out = nn.Linear(4 * dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        """`values` is [items, dim]. `mask` is from `_causal_mask`."""
        spans, _, length, _ = mask.shape
        projected = self.attention_in(self.attention_norm(values))
        padded = F.pad(projected, (0, 0, length, spans * length - len(values)))
        query, *others = padded.view(spans + 1, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        key, value = (torch.cat([each[:-1], each[1:]], 2) for each in others)
        attended = F.scaled_dot_product_attention(query[1:], key, value, mask)
        attended = attended.transpose(1, 2).reshape(spans * length, -1)[: len(values)]
        values = values + self.dropout(self.attention_out(attended))
        hidden = F.gelu(self.feed_forward_in(self.feed_forward_norm(values)))
        output: Tensor = values + self.dropout(self.feed_forward_out(hidden))
        return output


def _causal_mask(positions: Tensor, length: int) -> Tensor:
    """What each item may attend to, given its position [items] in a sequence of up to `length`.

    The items of all sequences are cut into spans of `length`, so that short sequences need no
    padding. An item's sequence began in its own span or the one before. The mask has both:
    [spans, 1, length, 2 * length].
    """
    spans = len(positions) // length + 1
    positions = F.pad(positions, (0, spans * length - len(positions))).view(spans, 1, length, 1)
    places = torch.arange(2 * length, device=positions.device)
    distances = places[length:, None] - places
    return (distances >= 0) & (distances <= positions)


class CausalEncoder(nn.Module):
    """SASRec's self-attention (Kang and McAuley, 2018), over sequences of up to `history` items."""

    def __init__(
        self, dim: int, history: int, layers: int, heads: int, dropout: float, init_std: float
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(history, dim))
        self.input_norm = _Norm(dim)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(layers))
        self.output_norm = _Norm(dim)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=init_std)

    def forward(self, users: Tensor, items: Tensor, lengths: Tensor) -> Tensor:
        """The query after each item: [items, dim].

        `users` [sequences, dim] is added at every position. `items` [items, dim] runs through one
        sequence after another, whose `lengths` are [sequences].
        """
        owners = torch.repeat_interleave(lengths, output_size=len(items))
        starts = (lengths.cumsum(0) - lengths).index_select(0, owners)
        positions = torch.arange(len(items), device=items.device) - starts
        context = users.index_select(0, owners) + self.positions.index_select(0, positions)
        values = self.dropout(self.input_norm(items + context))
        mask = _causal_mask(positions, len(self.positions))
        for block in self.blocks:
            values = block(values, mask)
        queries: Tensor = self.output_norm(values)
        return queries


def query_network(settings: Mapping[str, Any]) -> nn.Module:
    """For the keys of the config's `model`."""
    if settings["name"] == "two_tower":
        return QueryTower(*(settings[key] for key in ("dim", "hidden", "temperature", "init_std")))
    keys = "dim", "history", "layers", "heads", "dropout", "init_std"
    return CausalEncoder(*(settings[key] for key in keys))
