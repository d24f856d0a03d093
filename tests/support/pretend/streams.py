"""Streams and events, which run nothing later but find what would race on a real card.

Each stream has a vector clock: for every stream, how many of its ops this one comes after.
"""

import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.support.pretend.counting import calling_line
from tests.support.pretend.events import Event


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = Counter()

    def record_event(self):
        return Event(self.clock.copy())

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.clock |= other.clock


class RecordedEvent(Event):
    """An event that is made first, and recorded later."""

    def __init__(self):
        super().__init__(Counter())

    def record(self):
        self.clock = current_stream().clock.copy()


MAIN = Stream()
_current = [MAIN]
_watches = []


def current_stream(device=None):
    return _current[-1]


@contextmanager
def stream(other):
    _current.append(other)
    try:
        yield
    finally:
        _current.pop()


@dataclass
class _Block:
    """An allocation. Its last write and its last uses are times on their streams' clocks."""

    owner: Stream
    written: Counter = field(default_factory=Counter)
    used: Counter = field(default_factory=Counter)
    recorded: set = field(default_factory=set)


@dataclass
class Watch:
    races: Counter = field(default_factory=Counter)  # by (line of the package, what is wrong)
    side_lines: set = field(default_factory=set)  # the lines that ran ops off the main stream
    blocks: dict = field(default_factory=dict)  # by address
    # By stream: the last uses, unrecorded, of the memory that has gone back to it.
    freed: dict = field(default_factory=lambda: defaultdict(Counter))


@contextmanager
def watched():
    """Follows the tensors that are made while the block runs."""
    _watches.append(Watch())
    try:
        yield _watches[-1]
    finally:
        _watches.pop()


def _require(watch, times, problem):
    if any(current_stream().clock[other] < time for other, time in times.items()):
        watch.races[calling_line(), problem] += 1


def _blocks(watch, tensors):
    found = (watch.blocks.get(tensor.untyped_storage().data_ptr()) for tensor in tensors)
    return list(filter(None, found))


def note_allocation(storage):
    """As in CUDA's caching allocator, it may be any memory that its stream has had before."""
    for watch in _watches:
        own = current_stream()
        _require(watch, watch.freed[own], "takes memory that another stream may still use")
        own.clock[own] += 1
        made = Counter({own: own.clock[own]})
        block = watch.blocks[storage.data_ptr()] = _Block(own, made, made.copy())
        weakref.finalize(storage, _free, watch, storage.data_ptr(), block)


def _free(watch, address, block):
    if watch.blocks.get(address) is block:
        del watch.blocks[address]
    freed = watch.freed[block.owner]
    for other, time in block.used.items():
        if other not in block.recorded:
            freed[other] = max(freed[other], time)


def note_op(tensors, written=()):
    """An op on the current stream reads the device `tensors`, and writes those in `written`."""
    for watch in _watches:
        own = current_stream()
        own.clock[own] += 1
        if own is not MAIN:
            watch.side_lines.add(calling_line())
        for block in _blocks(watch, written):
            _require(watch, block.used, "writes what another stream may still use")
            block.written = Counter({own: own.clock[own]})
        for block in _blocks(watch, tensors):
            _require(watch, block.written, "reads what another stream may not have written")
            block.used[own] = own.clock[own]


@contextmanager
def noting_program(tensors, as_host):
    """A Triton program does not declare what it writes, so that is told from what has changed."""

    def contents():
        return [as_host(t).contiguous().view(-1).view(torch.uint8).clone() for t in watched_tensors]

    watched_tensors = tensors if _watches else []
    before = contents()
    yield
    same = map(torch.equal, before, contents())
    note_op(tensors, [t for t, equal in zip(watched_tensors, same, strict=True) if not equal])


def record_stream(tensor, other):
    for watch in _watches:
        for block in _blocks(watch, [tensor]):
            block.recorded.add(other)
