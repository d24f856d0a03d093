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


class _Block(nn.Module):
    """A transformer's layer, with its norms first. Only attention sees padding."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.attention_in = nn.Linear(dim, 3 * dim)
        self.attention_out = nn.Linear(dim, dim)
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.feed_forward_in = nn.Linear(dim, 4 * dim)
        self.feed_forward_out = nn.Linear(4 * dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor, slots: Tensor, sequences: int, length: int) -> Tensor:
        """`values` [items, dim] have the `slots` [items] among [sequences * length]."""
        projected = self.attention_in(self.attention_norm(values))
        padded = projected.new_zeros(sequences * length, projected.shape[1])
        padded = padded.index_copy_(0, slots, projected).view(sequences, length, 3, self.heads, -1)
        query, key, value = padded.permute(2, 0, 3, 1, 4)
        # Padding comes last, so the causal mask hides it.
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        attended = attended.transpose(1, 2).reshape(sequences * length, -1).index_select(0, slots)
        values = values + self.dropout(self.attention_out(attended))
        hidden = F.gelu(self.feed_forward_in(self.feed_forward_norm(values)))
        output: Tensor = values + self.dropout(self.feed_forward_out(hidden))
        return output


class CausalEncoder(nn.Module):
    """SASRec's self-attention (Kang and McAuley, 2018), over sequences of up to `history` items."""

    def __init__(
        self, dim: int, history: int, layers: int, heads: int, dropout: float, init_std: float
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(history, dim))
        self.input_norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(layers))
        self.output_norm = nn.LayerNorm(dim)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=init_std)

    def forward(self, users: Tensor, items: Tensor, lengths: Tensor) -> Tensor:
        """The query after each item: [items, dim].

        `users` [sequences, dim] is added at every position. `items` [items, dim] runs through one
        sequence after another, whose `lengths` are [sequences].
        """
        length, dim = self.positions.shape
        shifts = torch.arange(len(lengths), device=lengths.device) * length
        shifts = shifts - (lengths.cumsum(0) - lengths)
        slots = shifts.repeat_interleave(lengths, output_size=len(items))
        slots = slots + torch.arange(len(items), device=slots.device)
        context = (users[:, None] + self.positions).view(-1, dim).index_select(0, slots)
        values = self.dropout(self.input_norm(items + context))
        for block in self.blocks:
            values = block(values, slots, max(1, len(lengths)), length)
        queries: Tensor = self.output_norm(values)
        return queries


def query_network(settings: Mapping[str, Any]) -> nn.Module:
    """For the keys of the config's `model`."""
    if settings["name"] == "two_tower":
        return QueryTower(*(settings[key] for key in ("dim", "hidden", "temperature", "init_std")))
    keys = "dim", "history", "layers", "heads", "dropout", "init_std"
    return CausalEncoder(*(settings[key] for key in keys))
