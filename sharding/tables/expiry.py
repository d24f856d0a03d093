"""Drops the keys of a dynamic table that training has not seen for `expire_after` steps.

Finding them takes a pass over all keys, so only some steps do. Those go by the optimizer's count
of steps, and so are the same under any plan and after a resume.
"""

from shardwright.sharding.tables.table import Table

_PASSES = 8  # in `expire_after` steps


def expire_keys(table: Table) -> None:
    """To be called on all ranks after each step, for a table that has an `expire_after`."""
    assert table.dynamic is not None and table.dynamic.expire_after is not None
    steps = table.dynamic.expire_after
    if table.steps % max(1, steps // _PASSES):
        return
    for shard in table.local_shards:
        assert shard.key_index is not None
        shard.key_index.expire(min(table.clock - steps, table.pinned_from), table.clock)
    table.squared_norm = table.saved_squared_norm = None
