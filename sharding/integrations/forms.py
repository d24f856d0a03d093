"""The sharded forms of other libraries' modules."""

import sys
from collections.abc import Sequence

from shardwright.sharding.modules.sharded import Sharded


def integrated_forms() -> Sequence[type[Sharded]]:
    """The forms for libraries that are imported already: a model holds no other's modules."""
    if "torchrec" not in sys.modules:
        return ()
    from shardwright.sharding.integrations.torchrec.modules import FORMS

    return FORMS
