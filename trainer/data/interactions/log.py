"""Reads a prepared log: users' items, the features of both, and who is to be ranked for."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.trainer.data.interactions import files
from shardwright.trainer.data.interactions.files import HELD_OUT, TRAINING, VALIDATION
from shardwright.trainer.data.interactions.lists import Lists
from shardwright.trainer.randomness import Integers


class FeatureValues(NamedTuple):
    """The features of some users or items."""

    ids: list[Lists]  # for each feature of ids, a list for each entity
    numbers: NDArray[np.float32]  # [entities, numeric features]


class Entities:
    """The users, or the items."""

    def __init__(self, folder: Path, name: str, side: files.Side) -> None:
        self.side = side
        self.keys = files.mapped(folder / f"{name}_keys.bin", "<u8")
        numbers = files.mapped(folder / f"{name}_numbers.bin", "<f4")
        self._numbers = numbers.reshape(side.count, len(side.numeric))
        self._features = [
            (
                files.mapped(folder / f"{name}_{index}_edges.bin", "<i8"),
                files.mapped(folder / f"{name}_{index}_rows.bin", "<i4"),
            )
            for index in range(len(side.features))
        ]
        self.feature_bytes = numbers.nbytes + sum(a.nbytes + b.nbytes for a, b in self._features)

    def features(self, entities: Integers) -> FeatureValues:
        ids = [
            Lists.of_spans(rows, edges[entities], edges[entities + 1])
            for edges, rows in self._features
        ]
        return FeatureValues(ids, self._numbers[entities])


class InteractionLog:
    """The arrays are mapped, so a rank holds the pages that it has read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta = files.read_meta(folder)
        self.notes = files.Notes(**json.loads((folder / "notes.json").read_text()))
        self.users = Entities(folder, "user", self.meta.users)
        self.items = Entities(folder, "item", self.meta.items)
        self.item_counts: Integers = files.mapped(folder / "item_counts.bin", "<i8")
        self.events = files.mapped(folder / "events.bin", "<i4")
        self.bounds: Integers = files.mapped(folder / "bounds.bin", "<i8")

    def starts(self, part: int) -> Integers:
        """[users]: where that part of each user's events starts. Part 3 is the next user's 0."""
        return self.bounds[part:][:: len(files.PARTS)][: self.meta.users.count]

    def counts(self, part: int) -> Integers:
        """[users]: the events in that part."""
        return self.starts(part + 1) - self.starts(part)

    def items_before(self, users: Integers, part: int) -> Lists:
        """Those items of each user's parts before `part` that are in the catalogue.

        A user of -1 has none.
        """
        starts = self.starts(TRAINING)[users]
        stops = np.where(users < 0, starts, self.starts(part)[users])
        items = Lists.of_spans(self.events, starts, stops)
        return items.where(items.values >= 0)

    def most_popular(self, count: int) -> Integers:
        """The items with the most training rows. Of equals, the lower number comes first."""
        return np.argsort(-self.item_counts, kind="stable")[:count].copy()

    @cached_property
    def train_rows(self) -> int:
        return int(self.counts(TRAINING).sum())

    @property
    def resident_bytes(self) -> int:
        """Of what training reads."""
        arrays = self.item_counts, self.events, self.bounds
        features = self.users.feature_bytes + self.items.feature_bytes
        return sum(array.nbytes for array in arrays) + features

    @property
    def seen_parts(self) -> int:
        """So many parts of each user are rows of data.path."""
        return len(files.PARTS) if self.meta.held_out_is_seen else HELD_OUT

    def validation_audience(self) -> "Audience":
        return self._audience_of(VALIDATION)

    def held_out_audience(self) -> "Audience":
        return self._audience_of(HELD_OUT)

    def _audience_of(self, part: int) -> "Audience":
        users = np.flatnonzero(self.counts(part))
        spans = self.starts(part)[users], self.starts(part + 1)[users]
        return Audience(self.folder, users, users, part, self.events, *spans)

    def whole_audience(self) -> "Audience":
        """All users, in the order of the files, with nothing left to find."""
        users = files.mapped(self.folder / "first_rows.bin", "<i8").argsort()
        nowhere = np.zeros(len(users), np.int64)
        return Audience(self.folder, users, users, self.seen_parts, self.events, nowhere, nowhere)

    def audience_in(self, folder: Path) -> "Audience":
        """The users of other prepared rows, in their order. The items there are to be found."""
        numbers = files.mapped(folder / "first_rows.bin", "<i8").argsort()
        user_keys = files.mapped(folder / "user_keys.bin", "<u8")[numbers]
        item_keys = files.mapped(folder / "event_keys.bin", "<u8")
        edges = files.mapped(folder / "bounds.bin", "<i8")[:: len(files.PARTS)]
        return Audience(
            folder,
            numbers,
            files.find_keys(self.users.keys, user_keys),
            self.seen_parts,
            files.find_keys(self.items.keys, item_keys),
            edges[numbers],
            edges[numbers + 1],
        )


@dataclass(frozen=True)
class Audience:
    """Users for whom the catalogue is ranked. Arrays but `events` are [members]."""

    folder: Path  # that has their ids
    numbers: Integers  # of their ids there
    users: Integers  # their numbers in the log, or -1
    seen_parts: int  # so many parts of a user's events are known to the model
    events: NDArray[np.integer]  # with the items that should be found, from `starts` to `stops`
    starts: Integers
    stops: Integers

    def __len__(self) -> int:
        return len(self.users)

    @property
    def bytes(self) -> int:
        return self.users.nbytes + self.starts.nbytes + self.stops.nbytes

    def wanted(self, members: Integers) -> Lists:
        """The items that should be found. One outside the catalogue is -1."""
        return Lists.of_spans(self.events, self.starts[members], self.stops[members])

    def ids(self, members: Integers) -> list[str]:
        return files.read_ids(self.folder / "user_ids.arrow", self.numbers[members])
