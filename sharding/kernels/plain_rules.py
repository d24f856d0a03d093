"""The updates that the CPU kernels fuse: SGD and Adagrad, without weight decay or momentum."""

from shardwright.sharding.kernels.bags import FusedUpdate
from shardwright.sharding.kernels.portable import PortableKernel
from shardwright.sharding.tables.table import Table

PLAIN_RULES = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 2}


class PlainRulesKernel(PortableKernel):
    def fused_update(self, table: Table) -> FusedUpdate | None:
        """A number from `PLAIN_RULES`, the learning rate, and eps."""
        group = table.group
        plain = not group["weight_decay"] and "momentum_buffer" not in table.state_names
        if table.rule not in PLAIN_RULES or not plain or table.needs_whole_rows:
            return None
        eps = 0.0 if table.rule == "sgd" else group["eps"]
        return PLAIN_RULES[table.rule], table.learning_rate(), eps
