"""The modules that `exclude=` keeps plain."""

from collections.abc import Iterable

from torch import nn

from shardwright.errors import ShardwrightError, suggest

Exclusions = Iterable[str | nn.Module]


def excluded_modules(model: nn.Module, exclude: Exclusions) -> set[nn.Module]:
    """Those that `exclude` gives or names by their paths, and all that they hold."""
    if isinstance(exclude, str | nn.Module) or not isinstance(exclude, Iterable):
        raise ShardwrightError(
            f"exclude must be a list of modules or their names, not {exclude!r:.80}"
        )
    by_path = dict(model.named_modules(remove_duplicate=False))
    members = set(by_path.values())
    excluded: set[nn.Module] = set()
    for entry in exclude:
        if isinstance(entry, str) and entry not in by_path:
            raise ShardwrightError(
                f"exclude names '{entry}', which is no module of the model. "
                + suggest(entry, by_path)
            )
        module = by_path[entry] if isinstance(entry, str) else entry
        if not isinstance(module, nn.Module) or module not in members:
            raise ShardwrightError(
                f"exclude holds an object of type {type(entry).__name__}, which is no module of "
                "the model"
            )
        excluded.update(module.modules())
    return excluded
