"""What torch's ops do with a sharded matrix. Importing this registers the rules.

The main ones each serve many ops: element-wise, reduction, row access and product. A composite op
is written in terms of those.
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
