"""From the config to a prepared log, which is made unless the cache has it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardwright.conf.data_schema import PATH_KEYS, InteractionData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.formats.folders import find_tables
from shardwright.trainer.data.interactions.files import FORMAT_VERSION
from shardwright.trainer.data.prepare.cache import prepared

_WORKER = "shardwright.trainer.data.interactions.prepare.worker"


def order_for_log(
    config: InteractionData, rules: int, *, sequential: bool
) -> tuple[dict[str, Any], list[Path]]:
    """The worker's request and files. A `sequential` model needs an order even without a time."""
    groups = {
        f"data.{key}": find_tables(path, f"data.{key}")
        for key in PATH_KEYS
        if (path := getattr(config, key))
    }
    held_out = {file.resolve() for file in groups.get("data.eval_path", [])}
    groups["data.path"] = [file for file in groups["data.path"] if file.resolve() not in held_out]
    if not groups["data.path"]:
        raise ShardwrightError("data.eval_path names the files of data.path: none is left to train")
    request = _request(config, rules, groups) | {"ordered": sequential or bool(config.time)}
    return request, [file for group in groups.values() for file in group]


def prepare_log(config: InteractionData, rules: int, *, sequential: bool) -> Path:
    request, files = order_for_log(config, rules, sequential=sequential)
    return prepared(config.cache_dir, files, _WORKER, request, shared=False)


def prepare_input(config: InteractionData, rules: int, *, with_items: bool) -> Path:
    """The rows of `config.path`, which a command on a saved run has set to its `input`."""
    files = find_tables(config.path, "input")
    request = _request(config, rules, {"input": files}) | {"with_items": with_items}
    return prepared(config.cache_dir, files, _WORKER, request, shared=False)


def _request(config: InteractionData, rules: int, groups: dict[str, list[Path]]) -> dict[str, Any]:
    """It is the cache's key, beside the files. So it leaves out how those were named."""
    unnamed = dict.fromkeys([*PATH_KEYS, "cache_dir"]) | {"path": ""}
    return {
        "version": FORMAT_VERSION,
        "rules": rules,
        "config": asdict(config) | unnamed,
        "files": {key: len(group) for key, group in groups.items()},
    }
