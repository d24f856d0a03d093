"""Where each field of `Settings` is in a shard's row of a program's `all_settings`."""

import triton.language as tl

from shardwright.sharding.kernels.settings import Settings

SETTING_FIELDS = tl.constexpr(len(Settings._fields))
(
    EVERY_ROW,
    RATE,
    EPS,
    DECAY,
    DECOUPLED_DECAY,
    MOMENTUM_KEPT,
    MOMENTUM_GAIN,
    GRADIENT_SHARE,
    MOMENTUM_SHARE,
    SQUARES_KEPT,
    SQUARES_GAIN,
) = map(tl.constexpr, range(len(Settings._fields)))
