"""The device's streams for copies and for the next batch's `input_dist`."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor


class OneStream:
    """All work is queued on the current stream, which keeps it in order.

    A pass calls `begin_pass`, runs forward, and may then prefetch the next pass's batch.
    """

    def copying(self) -> AbstractContextManager[object]:
        """Batches are copied to the device within this."""
        return nullcontext()

    def begin_pass(self, batch: Iterable[Tensor]) -> None:
        """The current stream is about to read the tensors of `batch`, and its prefetch if any."""

    def prefetching(self, batch: Iterable[Tensor]) -> AbstractContextManager[object]:
        """The lookups of a later pass, which read the tensors of `batch`, start within this."""
        return nullcontext()


class CopyStream(OneStream):
    """Batches are copied beside the main stream's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._module: Any = torch.get_device_module(device)
        self._copies = self._module.Stream(device)

    def copying(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], self._module.stream(self._copies))

    def begin_pass(self, batch: Iterable[Tensor]) -> None:
        self._take_over(batch)

    def prefetching(self, batch: Iterable[Tensor]) -> AbstractContextManager[object]:
        self._take_over(batch)
        return nullcontext()

    def _take_over(self, batch: Iterable[Tensor]) -> None:
        """Have the current stream wait for the copy, and the allocator for the current stream."""
        stream = self._module.current_stream()
        stream.wait_stream(self._copies)
        for tensor in batch:
            tensor.record_stream(stream)


class CopyAndPrefetchStreams(CopyStream):
    """The next batch's `input_dist` also runs beside the main stream's kernels.

    The main stream reads what a prefetch has made. When the host frees such a tensor, the allocator
    gives its memory to the prefetch's stream again at once, perhaps before that read has run.
    `record_stream` would prevent it, but those tensors are the lookup's own. So a prefetch waits
    for the main stream to reach the start of the present pass, and prefetches take two streams in
    turn: whatever the present forward pass reads and frees belongs to the other one.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._next = self._module.Stream(device)
        self._last = self._module.Stream(device)
        self._pass_started: Any = None  # an event of the main stream
        self._prefetched = False  # whether the last pass has started the next one's lookups

    def begin_pass(self, batch: Iterable[Tensor]) -> None:
        super().begin_pass(batch)
        main = self._module.current_stream()
        main.wait_stream(self._last)
        self._pass_started = main.record_event() if self._prefetched else None
        self._prefetched = False

    @contextmanager
    def prefetching(self, batch: Iterable[Tensor]) -> Iterator[None]:
        stream = self._next
        self._next, self._last = self._last, stream
        if self._pass_started is None:  # a first lookup makes index tensors that later ones read
            stream.wait_stream(self._module.current_stream())
        else:
            stream.wait_event(self._pass_started)
        with self._module.stream(stream):
            self._take_over(batch)
            yield
        self._prefetched = True
