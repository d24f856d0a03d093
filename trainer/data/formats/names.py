"""How the names of columns are compared. Ranks use this too, and so it needs no Arrow."""

import re


def plain(name: str) -> str:
    """A column's name without differences of case, or between spaces and underscores."""
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()
