"""What carries bytes between ranks. A transport trusts that all ranks are in the same call."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.sharding.comm.outbox import Outbox

Numbers = NDArray[np.int64]
Finish = Callable[[], object]  # waits until an exchange is complete


class Transport(ABC):
    """Sizes and rows are listed by rank, and count values, not bytes."""

    asynchronous = True  # whether a message travels while the caller computes
    shares_memory = False  # whether it has `open_boxes` and `close_outbox`

    @abstractmethod
    def all_to_all(
        self, message: Tensor, buffer: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Finish:
        """Begin to send the flat `message`, and to fill the flat `buffer`."""

    @abstractmethod
    def all_reduce_(self, tensor: Tensor) -> None:
        """Replace the contiguous `tensor` by its sum over ranks, with the same bits on all."""

    def open_boxes(self, send: Sequence[int], receive: Sequence[int]) -> tuple[Tensor, Outbox]:
        """The fp32 tensor that all ranks' messages will fill, and where to write this rank's.

        The caller keeps the tensor until the exchange has finished, or drops it unread.
        """
        raise NotImplementedError

    def close_outbox(self) -> Finish:
        """Tell the ranks that the outbox of `open_boxes` has been written."""
        raise NotImplementedError

    def average_(self, tensors: Sequence[Tensor], ranks: int) -> None:
        """Replace each contiguous tensor by its mean over the `ranks`."""
        flat = torch.cat([tensor.view(-1) for tensor in tensors])
        self.all_reduce_(flat)
        sums = flat.split_with_sizes([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            torch.mul(total, 1 / ranks, out=tensor.view(-1))

    def exchange_rows(self, rows: Numbers) -> Numbers:
        """Send each rank its row of `rows` [ranks, width], and return the rows that they sent."""
        ranks, width = rows.shape
        sizes = [width] * ranks
        received = self.exchange_on_host(torch.from_numpy(rows).view(-1), sizes, sizes)
        return received.view(ranks, width).numpy()

    def exchange_on_host(
        self, message: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Tensor:
        """An all-to-all from the CPU's memory to the CPU's memory, which waits for its end."""
        buffer = message.new_empty(sum(receive))
        self.all_to_all(message, buffer, send, receive)()
        return buffer

    def gather_json(self, value: Any, ranks: int) -> list[Any]:
        """Every rank's value. JSON, so that no rank unpickles what another sent."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = self.exchange_rows(np.full((ranks, 1), len(text)))[:, 0].tolist()
        texts = self.exchange_on_host(text.repeat(ranks), [len(text)] * ranks, lengths)
        return [json.loads(part.numpy().tobytes()) for part in texts.split_with_sizes(lengths)]
