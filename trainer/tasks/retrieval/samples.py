"""The training samples of each model: histories, and the items that they are to predict.

A sample depends on the seed, the epoch and its number alone, and holds training rows only.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwright.conf.model_schema import RetrievalModel, TwoTowerModel
from shardwright.trainer.data.interactions.files import TRAINING
from shardwright.trainer.data.interactions.lists import Lists, places
from shardwright.trainer.data.interactions.log import InteractionLog
from shardwright.trainer.randomness import Integers, uniform

# Keys that make the random draws independent of each other.
_DRAW_WINDOW = 0
_DRAW_HISTORY = 1
_DRAW_ID = 2
_DRAW_NEGATIVES = 3


class Histories(NamedTuple):
    users: Integers  # [users]
    with_id: NDArray[np.bool_]  # [users]: whether the model is given the user's id
    items: Lists  # a list for each user


class Samples(Protocol):
    count: int
    history: float  # the mean length of a sample's
    targets_per_sample: float
    resident_bytes: int

    def histories(self, rows: Integers, epoch: int) -> Histories: ...

    def targets(self, rows: Integers) -> Integers:
        """An item for each query that the model makes of these samples."""


class _ByUser:
    """Samples that are numbered user by user, given each user's number of them."""

    def __init__(self, log: InteractionLog, counts: Integers) -> None:
        self._log = log
        self._edges = np.concatenate([[0], counts.cumsum()])
        self.count = int(self._edges[-1])
        self.resident_bytes = self._edges.nbytes

    def _locate(self, rows: Integers) -> tuple[Integers, Integers, Integers, Integers]:
        """Each sample's user and place among the user's, and where its training events lie."""
        users = self._edges.searchsorted(rows, "right") - 1
        starts = self._log.starts(TRAINING)[users]
        stops = self._log.starts(TRAINING + 1)[users]
        return users, rows - self._edges[users], starts, stops


class Pairs(_ByUser):
    """A sample is one row. Its history is the user's earlier items, or without times all others."""

    targets_per_sample = 1.0

    def __init__(self, log: InteractionLog, config: TwoTowerModel, seed: int) -> None:
        counts = log.counts(TRAINING)
        super().__init__(log, counts)
        self._config = config
        self._seed = seed
        longest = np.clip(counts - 1, 0, config.history)
        totals = counts * longest
        if log.meta.ordered:  # a user's first rows have shorter histories
            totals -= longest * (longest + 1) // 2
        self.history = float(totals.sum() / self.count * (1 - config.dropout))

    def targets(self, rows: Integers) -> Integers:
        _, place, starts, _ = self._locate(rows)
        targets: Integers = self._log.events[starts + place].astype(np.int64)
        return targets

    def histories(self, rows: Integers, epoch: int) -> Histories:
        config = self._config
        users, place, starts, stops = self._locate(rows)
        if self._log.meta.ordered:
            earliest = np.maximum(place - config.history, 0)
            items = Lists.of_spans(self._log.events, starts + earliest, starts + place)
        else:
            offsets = uniform(rows, self._seed, epoch, _DRAW_WINDOW)
            items = self._others(starts, stops - starts - 1, place, offsets)
        owners = items.owners
        cells = rows[owners] * config.history + places(items.lengths)
        kept = uniform(cells, self._seed, epoch, _DRAW_HISTORY) >= config.dropout
        kept &= items.values != self._log.events[starts + place][owners]  # the user may repeat it
        with_id = uniform(rows, self._seed, epoch, _DRAW_ID) >= config.id_dropout
        return Histories(users, with_id, items.where(kept))

    def _others(
        self, starts: Integers, others: Integers, place: Integers, offsets: NDArray[np.float64]
    ) -> Lists:
        """A window that wraps around each user's `others` items, from a share `offsets` of them."""
        lengths = np.minimum(others, self._config.history)
        first = (offsets * others).astype(np.int64)
        indices = (first.repeat(lengths) + places(lengths)) % others.repeat(lengths)
        indices += indices >= place.repeat(lengths)
        return Lists(self._log.events[starts.repeat(lengths) + indices].astype(np.int64), lengths)


class Sequences(_ByUser):
    """A sample is a stretch of a user's items, each of which predicts the next.

    The stretches are cut from the end, so only a user's earliest is short.
    """

    def __init__(self, log: InteractionLog, length: int) -> None:
        targets = np.maximum(log.counts(TRAINING) - 1, 0)
        super().__init__(log, -(-targets // length))
        self._length = length
        self.history = self.targets_per_sample = float(targets.sum() / max(1, self.count))

    def _stretches(self, rows: Integers) -> tuple[Integers, Integers, Integers]:
        """Each sample's user, and where its history starts and stops among the events."""
        users, place, starts, stops = self._locate(rows)
        stops = stops - 1 - place * self._length
        return users, np.maximum(starts, stops - self._length), stops

    def targets(self, rows: Integers) -> Integers:
        _, starts, stops = self._stretches(rows)
        return Lists.of_spans(self._log.events, starts + 1, stops + 1).values

    def histories(self, rows: Integers, epoch: int) -> Histories:
        users, starts, stops = self._stretches(rows)
        items = Lists.of_spans(self._log.events, starts, stops)
        return Histories(users, np.zeros(len(rows), bool), items)


def samples_for(log: InteractionLog, config: RetrievalModel, seed: int) -> Samples:
    if isinstance(config, TwoTowerModel):
        return Pairs(log, config, seed)
    return Sequences(log, config.history)


def chances_to_miss(
    log: InteractionLog, items: Integers, targets: float, draws: int
) -> NDArray[np.float64]:
    """That each item is among neither a step's `targets` nor its `draws` from the catalogue."""
    shares = log.item_counts[items] / log.train_rows
    chances: NDArray[np.float64] = (1 - shares) ** targets * (1 - 1 / log.meta.items.count) ** draws
    return chances


class NegativePool:
    """The items of a step's sampled softmax: all its targets, and some drawn from the catalogue.

    An item is in the pool once, however often it is drawn. So a target is never its own negative.
    """

    def __init__(self, log: InteractionLog, draws: int, seed: int) -> None:
        self._log = log
        self._draws = draws
        self._seed = seed

    def items(self, targets: Integers, *step_keys: int) -> Integers:
        """For the `targets` of a whole step, which `step_keys` tell from any other."""
        shares = uniform(np.arange(self._draws), self._seed, _DRAW_NEGATIVES, *step_keys)
        drawn = (shares * self._log.meta.items.count).astype(np.int64)
        return np.unique(np.concatenate([targets, drawn]))

    def log_chances(self, items: Integers, targets: int) -> NDArray[np.float32]:
        """The log of each item's chance to be in the pool of a step with so many targets."""
        missed = chances_to_miss(self._log, items, targets, self._draws)
        chances: NDArray[np.float32] = np.log1p(-missed).astype(np.float32)
        return chances
