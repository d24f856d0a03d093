"""Which rank prints, for code that runs without torch or before the process group exists."""

import os


def is_first_rank() -> bool:
    """A process that torchrun has not started is its job's only rank."""
    return os.environ.get("RANK", "0") == "0"
