"""The error for a caller's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class ShardwrightError(ValueError):
    """Bad input. The message names the cause, the value, and what to change."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    if near:
        return f"Did you mean '{by_lowercase[near[0]]}'?"
    return f"Choose from: {listing(by_lowercase.values(), 20)}."


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
