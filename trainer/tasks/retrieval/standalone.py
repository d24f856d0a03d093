"""Makes queries for an exported retrieval model. It needs torch, NumPy and safetensors.

>>> model = QueryModel("runs/first/export")
>>> queries = model.encode(["user 1"])
>>> scores = queries @ model.item_vectors.T  # column i is model.item_ids[i]
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from shardwright.trainer.tasks.retrieval.networks import query_network

FORMAT_VERSION = 1


class QueryModel:
    """An item's score for a query is their dot product. Ids are text, or whole numbers."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        description = self._json("model")
        if description["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} is newer than this script: use its own query.py")
        self._settings = description["model"]
        self._network = query_network(self._settings).eval()
        self._network.load_state_dict(load_file(self._folder / "query.safetensors"))
        self.popular_items: list[str] = description["popular_items"]  # for users with no history
        self.item_ids: list[str] = self._json("item_ids")
        self.item_vectors = self._array("item_vectors")  # [items, dim], mapped from its file
        self._item_inputs = self._array(description["item_inputs"])
        self._user_inputs = self._array("user_inputs")
        self._seen_edges = self._array("seen_edges")
        self._seen_items = self._array("seen_items")

    def _json(self, name: str) -> Any:
        return json.loads((self._folder / f"{name}.json").read_bytes())

    def _array(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self._folder / f"{name}.npy", mmap_mode="r", allow_pickle=False))

    @cached_property
    def _users(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self._json("user_ids"))}

    @cached_property
    def _items(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.item_ids)}

    def seen(self, user: object) -> list[str]:
        """The user's items in the log, oldest first. An unknown user has none."""
        return [self.item_ids[item] for item in self._seen(self._users.get(str(user)))]

    def _seen(self, user: int | None) -> list[int]:
        if user is None:
            return []
        items: list[int] = self._seen_items[slice(*self._seen_edges[user : user + 2])].tolist()
        return items

    @torch.inference_mode()
    def encode(
        self, users: Sequence[object], histories: Sequence[Sequence[object]] | None = None
    ) -> NDArray[np.float32]:
        """A query for each user: [users, dim].

        `histories` replace those of the log, each with its oldest item first. A user may then be
        unknown, or None. Unknown items are left out.
        """
        if isinstance(users, str) or any(isinstance(items, str) for items in histories or ()):
            raise TypeError("give a list of users, and a list of items for each history")
        numbers = [self._users.get(str(user)) for user in users]
        if histories is None:
            lists = list(map(self._seen, numbers))
        else:
            lists = [[self._items[i] for i in map(str, h) if i in self._items] for h in histories]
        for user, items in zip(users, lists, strict=True):
            if not items:
                raise ValueError(f"user {user!r} has no item of the catalogue: offer popular_items")
        lists = [items[-self._settings["history"] :] for items in lists]
        lengths = torch.tensor(list(map(len, lists)), dtype=torch.int64)
        item_vectors = torch.from_numpy(self._item_inputs[[i for items in lists for i in items]])
        user_vectors = torch.zeros(len(users), self._settings["dim"])
        for row, number in enumerate(numbers):
            if number is not None:
                user_vectors[row] = torch.tensor(self._user_inputs[number])
        if self._settings["name"] == "two_tower":
            means = torch.segment_reduce(item_vectors, "mean", lengths=lengths, unsafe=True)
            queries = self._network(user_vectors, means)
        else:
            queries = self._network(user_vectors, item_vectors, lengths)[lengths.cumsum(0) - 1]
        result: NDArray[np.float32] = queries.numpy()
        return result
