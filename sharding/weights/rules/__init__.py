"""What torch's ops do with a sharded matrix. Importing this registers the rules.

They are four, and each serves many ops: element-wise, reduction, row access and product.
"""

from shardwright.sharding.weights.rules import (
    composite,
    concatenation,
    elementwise,
    in_place,
    product,
    reduction,
    rows,
    views,
)

__all__ = [
    "composite",
    "concatenation",
    "elementwise",
    "in_place",
    "product",
    "reduction",
    "rows",
    "views",
]
