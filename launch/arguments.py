"""The command line that all commands share: Hydra's overrides, `--help` and `--cfg`."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import resources
from typing import NoReturn

from omegaconf import OmegaConf

from shardwright.conf.compose import GROUPS, compose_yaml, load_config, options
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError

_ON_A_RUN = ("evaluate", "predict", "export", "report")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ShardwrightError(f"{message}. Settings are given as key=value: see --help.")


def read_config(
    command: str, purpose: str, argv: Sequence[str], *, quiet: bool = False
) -> Config | None:
    """The config that `argv` describes, or None if it only asked for something to be printed."""
    parser = _Parser(prog=f"shardwright {command}", description=purpose, add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument(
        "-c",
        "--cfg",
        choices=("job", "hydra", "all"),
        nargs="?",
        const="job",
        help="show the config",
    )
    parser.add_argument("-p", "--package", help="with --cfg, show this part alone")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    # Hydra's way to write a sweep, 1,2,4, stands for the list.
    listed = (re.sub(r"^(cluster\.world_size)=(\d+(,\d+)+)$", r"\1=[\2]", word) for word in argv)
    arguments = parser.parse_intermixed_args(list(listed))
    if arguments.help:
        text = parser.format_help() + _settings_help(arguments.overrides)
    elif arguments.cfg:
        shown = compose_yaml(arguments.overrides, with_hydra=arguments.cfg != "job")
        package = arguments.package or ("hydra" if arguments.cfg == "hydra" else "")
        part = OmegaConf.select(shown, package, default=None) if package else shown
        if part is None:
            raise ShardwrightError(f"the config has no part '{package}'")
        resolve = arguments.resolve and arguments.cfg == "job"
        text = (
            OmegaConf.to_yaml(part, resolve=resolve) if OmegaConf.is_config(part) else f"{part}\n"
        )
    elif command in _ON_A_RUN:
        return _config_for_a_run(arguments.overrides)
    else:
        return load_config(arguments.overrides)
    if not quiet:
        sys.stdout.write(text)
    return None


def _config_for_a_run(overrides: Sequence[str]) -> Config:
    """The model and how its data is read come from the run. `data.path` stands for `input`."""
    overrides = [re.sub(r"^data\.(eval_)?path=", "input=", word) for word in overrides]
    for word in overrides:
        if re.match(r"[+~]*(data|model|train|optim|seed|experiment)\b", word):
            raise ShardwrightError(f"{word}: this comes from the run. New rows go in input=FILE.")
    return load_config(overrides)


def _settings_help(overrides: Sequence[str]) -> str:
    """The groups, and the commented YAML of the defaults and of the chosen data and model."""
    folder, chosen = resources.files("shardwright.conf"), compose_yaml(overrides)
    lines = ["", "groups:"]
    for group in GROUPS:
        lines.append(f"  {'+' * (group == 'experiment')}{group}={' | '.join(options(group))}")
    lines += ["", "keys and their defaults:", ""]
    lines.append(folder.joinpath("config.yaml").read_text().partition("\n\n")[2])
    for group in ("data", "model"):
        text = folder.joinpath(group, f"{chosen[group].name}.yaml").read_text()
        nested = not text.startswith("# @package _global_")
        lines += (
            [f"{group}:"] * nested + ["  " * nested + line for line in text.splitlines()] + [""]
        )
    return "\n".join(lines)
