"""Overrides as people type them, put in the form that Hydra's grammar takes."""

import re
from dataclasses import is_dataclass

from omegaconf import DictConfig, OmegaConf, open_dict

from shardwright.conf.data_schema import ColumnOverride, LabelOverride
from shardwright.conf.schema import TableOverride
from shardwright.planner.constraints import Constraint

# The mappings whose keys are the names of columns or tables, and what each entry is.
BY_NAME: dict[str, type] = {
    "data.per_column": ColumnOverride,
    "data.per_label": LabelOverride,
    "model.dims": int,
    "train.label_weights": float,
    "optim.per_table": TableOverride,
    "planner.constraints": Constraint,
    "checkpoint.tables": str,
}

_ESCAPED = r"__u([0-9a-f]+)__"  # a character of a name, by its code point
_NAME_IN_BRACES = r"(?<=[{,])\s*([^{}\[\],]+?)\s*(?=:\s*\{)"


def for_hydra(override: str) -> str:
    """The override with its value quoted, and its names escaped until `restore_names`."""
    if "=" not in override:
        return override
    key, _, value = override.partition("=")
    key, value = _escape_names(key, value)
    return f"{key}={_quoted(value)}"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def restore_names(config: DictConfig) -> None:
    """Undo the escaping of names, in place."""
    for key in BY_NAME:
        entries = OmegaConf.select(config, key)
        if not isinstance(entries, DictConfig):
            continue
        with open_dict(entries):
            for escaped, entry in entries.items_ex(resolve=False):
                del entries[escaped]  # every entry, so that they keep their order
                entries[unescaped(str(escaped))] = entry


def hydra_string(text: str) -> str:
    """`text` as a quoted value of an override."""
    return "'" + text.replace("'", r"\'") + "'"


def unescaped(key: str) -> str:
    return re.sub(_ESCAPED, lambda code: chr(int(code[1], 16)), key)


def _escape_names(key: str, value: str) -> tuple[str, str]:
    """Hydra takes no colon, space or accent in a key, and a dot there would be a step down."""
    for mapping, kind in BY_NAME.items():
        if key.lstrip("+~") == mapping and is_dataclass(kind):
            return key, re.sub(_NAME_IN_BRACES, lambda name: _escaped(name[1]), value)
        if key.lstrip("+~").startswith(f"{mapping}."):
            operator, _, name = key.partition(f"{mapping}.")
            setting = ""
            if "." in name and is_dataclass(kind) and not value.startswith("{"):
                name, dot, last = name.rpartition(".")
                setting = dot + last
            return f"{operator}{mapping}.{_escaped(name)}{setting}", value
    return key, value


def _escaped(name: str) -> str:
    """A backslash is Hydra's own escape, and is dropped."""
    name = re.sub(r"\\(.)", r"\1", name.strip("'\""))
    return re.sub(r"[^\w-]", lambda character: f"__u{ord(character[0]):x}__", name, flags=re.ASCII)


def _quoted(value: str) -> str:
    """Hydra takes an accent, a bracket or a semicolon only in quotes, which shells swallow."""
    has_hydra_syntax = re.search(r"['\"{}]|^\[.*\[", value)  # quotes, braces or nested lists
    needs_quotes = re.search(r"[^ -~]|[();#&!~=<>]|.\[|^,$|^\[.*\][^\]]", value)
    if has_hydra_syntax or not needs_quotes:
        return value
    if value.startswith("[") and value.endswith("]"):
        return "['" + re.sub(r"\s*,\s*", "','", value[1:-1].strip()) + "']"
    return f"'{value}'"
