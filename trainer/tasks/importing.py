"""Imports and calls the class that a `_target_` names. Its mistakes become one-line errors.

Only a target from the user's own command may get here: see trainer/checkpoint/trusted_code.py.
"""

import copy
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from shardwright.conf.targets import Target
from shardwright.errors import CommunicationError, ShardwrightError, suggest

_OUR_FOLDERS = [str(Path(__file__).parents[2] / name) for name in ("trainer", "sharding")]
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), *_OUR_FOLDERS)


def import_target(section: str, path: str) -> Callable[..., Any]:
    """The class at `path`, on sys.path or in the working directory. `section` is model or task."""
    setting = f"{section}._target_={path}"
    module_name, _, name = path.rpartition(".")
    with users_code(f"{setting} cannot be imported"):
        if _find(module_name) is None:
            raise ShardwrightError(
                f"{setting}: there is no module '{module_name}' in {Path.cwd()} or on Python's "
                "path. Run the command where it lies, or add its folder to PYTHONPATH."
            )
        module = importlib.import_module(module_name)
        kind: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(kind):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        advice = f" {suggest(name, classes)}" if classes else ""
        raise ShardwrightError(f"{setting}: module '{module_name}' has no class '{name}'.{advice}")
    return kind


def has_sibling(name: str, suffix: str) -> bool:
    """Whether the module `name + suffix` lies beside the module `name`. Neither is imported."""
    spec = _find(name)
    if spec is None or spec.origin is None:
        return False
    folder = Path(spec.origin).parents[0 if spec.submodule_search_locations is None else 1]
    return PathFinder.find_spec(name + suffix, [str(folder)]) is not None


def _find(name: str) -> ModuleSpec | None:
    """The working directory joins sys.path only for a module that is there and nowhere else."""
    parent = name.rpartition(".")[0]
    if parent and not (_find(parent) and hasattr(importlib.import_module(parent), "__path__")):
        return None
    if name in sys.modules:
        return sys.modules[name].__spec__ or ModuleSpec(name, None)
    spec = importlib.util.find_spec(name)
    if spec is None and not parent and (spec := PathFinder.find_spec(name, [os.getcwd()])):
        sys.path.append(os.getcwd())
    return spec


def construct(section: str, kind: Callable[..., Any], target: Target, first: object) -> Any:
    """`kind(first, **target.keys)`, once the keys have been checked against its signature."""
    _check_keys(section, kind, target)
    with users_code(f"{section}._target_={target.path} cannot be built"):
        return kind(first, **copy.deepcopy(target.keys))


def _check_keys(section: str, kind: Callable[..., Any], target: Target) -> None:
    try:
        parameters = list(inspect.signature(kind).parameters.values())[1:]
    except ValueError:  # it is written in C
        return
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [parameter.name for parameter in named]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for key in target.keys:
        if key not in names and not takes_any:
            advice = suggest(key, names) if names else "It takes none."
            raise ShardwrightError(f"{section}.{key} is no key of {target.path}. {advice}")
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in target.keys:
            raise ShardwrightError(
                f"{target.path} needs the key '{parameter.name}': "
                f"add +{section}.{parameter.name}=..."
            )


@contextmanager
def users_code(what_failed: str) -> Iterator[None]:
    """Turn an exception into our error, with the last line of the user's files that it passed."""
    try:
        yield
    except (ShardwrightError, CommunicationError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(("<", *_LIBRARIES))]
        place = f" (at {own[-1].filename}, line {own[-1].lineno})" if own else ""
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise ShardwrightError(f"{what_failed}: {type(error).__name__}: {cause}{place}") from error
