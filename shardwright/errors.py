"""The error for a caller's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class ShardwrightError(ValueError):
    """Bad input. The message names the cause, the value, and what to change.

    It is a `ValueError`. A bad batch on one rank raises it on all ranks, so that none is left
    waiting, and they can go on with the next batch.
    """


class DamagedCheckpointError(ShardwrightError):
    """A checkpoint's file is missing, cut short or changed. An older checkpoint may be whole."""


class NoFitError(ShardwrightError):
    """A job needs more memory or disk than its ranks have."""


class CommunicationError(RuntimeError):
    """A rank has stalled or exited. It is no bad input: the ranks cannot go on together."""


def error_to_json(error: ShardwrightError) -> dict[str, str]:
    """The error's type and message, to be sent to another process."""
    return {"type": type(error).__name__, "message": str(error)}


def error_from_json(fields: dict[str, str]) -> ShardwrightError:
    """The error that `error_to_json` described. Only the errors of this module keep their type."""
    types = {kind.__name__: kind for kind in (DamagedCheckpointError, NoFitError)}
    return types.get(fields["type"], ShardwrightError)(fields["message"])


def later_release_error(path: object) -> ShardwrightError:
    """The error for a file whose format is newer than this release."""
    return ShardwrightError(f"{path} was written by a later release: upgrade Shardwright")


def missing_extra(feature: str, package: str, extra: str) -> str:
    """Words for a `feature` whose `package` is not installed. Our `extra` brings that."""
    return f"{feature} needs {package}. In a checkout, run: pip install '.[{extra}]'"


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
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 rank` and `1,200 ranks`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
