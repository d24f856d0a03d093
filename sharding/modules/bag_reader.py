"""The arguments of `nn.EmbeddingBag` as a lookup's batch, without reading the device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.lookup.features import Features, KeyOrder
from shardwright.sharding.modules.jagged import as_ids, check_beside_ids


def _offsets_rule(ids: Tensor) -> str:
    return f"offsets must start at 0, never fall, and stay within the {len(ids)} ids"


class BagReader:
    """Ids that are in no bag go under a second key, which no feature reads.

    Those are padding, and ids past the last offset. Bad offsets become negative lengths, which the
    router finds.
    """

    def __init__(self, device: torch.device) -> None:
        self._one_key = KeyOrder([0], 1, device, _offsets_rule)
        self._two_keys = KeyOrder([0], 2, device, _offsets_rule)

    def __call__(
        self, module: nn.EmbeddingBag, input: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Features:
        ids = as_ids(input).view(-1)
        check_beside_ids(ids, offsets, "offsets")
        check_beside_ids(ids, weights, "per_sample_weights")
        if weights is not None and (module.mode != "sum" or weights.shape != input.shape):
            raise ShardwrightError("per_sample_weights need mode='sum' and the shape of the ids")
        weights = None if weights is None else weights.flatten()

        ends_early = module.include_last_offset and offsets is not None
        boundaries, bad = _boundaries(input, offsets, has_last=ends_early)
        if len(boundaries) == 1:  # there is no bag, and so no length that could be negative
            if ends_early and bad:
                raise ShardwrightError(_offsets_rule(ids))
            no_weights = None if weights is None else weights[:0]
            return Features(ids[:0], boundaries[:0].view(1, 0), no_weights, self._one_key)

        if module.padding_idx is not None:  # padding is in no sum, and no mean counts it
            is_padding = ids == module.padding_idx
            kept_before = F.pad((~is_padding).cumsum(0), (1, 0))
            boundaries = kept_before[boundaries.clamp(0, len(ids))]
            order = torch.argsort(is_padding.to(torch.uint8), stable=True)
            ids = ids[order]
            weights = None if weights is None else weights[order]
        lengths = boundaries.diff().unsqueeze(0)
        key_order = self._one_key
        if ends_early or module.padding_idx is not None:
            left_over = F.pad(len(ids) - boundaries[-1:], (0, lengths.shape[1] - 1))
            lengths = torch.cat([lengths, left_over.unsqueeze(0)])
            key_order = self._two_keys
        if bad is not None:
            lengths.masked_fill_(bad, -1)
        return Features(ids, lengths, weights, key_order)


def _boundaries(
    input: Tensor, offsets: Tensor | None, *, has_last: bool
) -> tuple[Tensor, Tensor | None]:
    """[bags + 1]: where each bag starts and the last ends, and [] whether `offsets` are bad."""
    if input.dim() == 2 and offsets is None:
        return torch.arange(len(input) + 1, device=input.device) * input.shape[1], None
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ShardwrightError("an EmbeddingBag takes 2-D ids, or 1-D ids with 1-D offsets")
    boundaries = as_ids(offsets, "offsets")
    if not has_last:
        boundaries = F.pad(boundaries, (0, 1), value=len(input))
    elif not len(boundaries):
        raise ShardwrightError(_offsets_rule(input))
    falls = (boundaries[1:] < boundaries[:-1]).any()  # a difference could wrap around
    return boundaries, falls | (boundaries[0] != 0) | (boundaries[-1] > len(input))
