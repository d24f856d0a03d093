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

_ON_A_RUN = ("evaluate", "predict", "export", "report")  # commands that read a trained run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ShardwrightError(f"{message}. Settings are given as key=value: see --help.")


def read_config(
    command: str, purpose: str, argv: Sequence[str], *, quiet: bool = False
) -> Config | None:
    """The config that `argv` describes, or None if it only asked for something to be printed."""
    # Hydra's way to write a sweep, 1,2,4, stands for the list.
    argv = [re.sub(r"^(cluster\.world_size)=(\d+(,\d+)+)$", r"\1=[\2]", arg) for arg in argv]
    parser = _make_parser(command, purpose)
    arguments = parser.parse_intermixed_args(argv)
    if arguments.help:
        text = parser.format_help() + _settings_help(arguments.overrides)
    elif arguments.cfg:
        text = _config_text(arguments)
    elif command in _ON_A_RUN:
        return _config_for_a_run(arguments.overrides)
    else:
        return load_config(arguments.overrides)
    if not quiet:
        sys.stdout.write(text)
    return None


def _make_parser(command: str, purpose: str) -> _Parser:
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
    return parser


def _config_text(arguments: argparse.Namespace) -> str:
    """What `--cfg` prints."""
    config = compose_yaml(arguments.overrides, with_hydra=arguments.cfg != "job")
    package = arguments.package
    if not package and arguments.cfg == "hydra":
        package = "hydra"
    selected = OmegaConf.select(config, package, default=None) if package else config
    if selected is None:
        raise ShardwrightError(f"the config has no part '{package}'")
    if not OmegaConf.is_config(selected):
        return f"{selected}\n"
    return OmegaConf.to_yaml(selected, resolve=arguments.resolve and arguments.cfg == "job")


def _config_for_a_run(overrides: Sequence[str]) -> Config:
    """The model and how its data is read come from the run.

    `data.path` stands for `input`, and `data.cache_dir` for `input_cache_dir`.
    """
    overrides = [re.sub(r"^data\.(eval_)?path=", "input=", override) for override in overrides]
    overrides = [re.sub(r"^data\.cache_dir=", "input_cache_dir=", each) for each in overrides]
    for override in overrides:
        if re.match(r"[+~]*(data|model|train|optim|seed|experiment)\b", override):
            raise ShardwrightError(
                f"{override}: this comes from the run. New rows go in input=FILE."
            )
    return load_config(overrides)


def _settings_help(overrides: Sequence[str]) -> str:
    """The groups, and the commented YAML of the defaults and of the chosen data and model."""
    folder = resources.files("shardwright.conf")
    chosen = compose_yaml(overrides)
    lines = ["", "groups:"]
    for group in GROUPS:
        prefix = "+" if group == "experiment" else ""
        lines.append(f"  {prefix}{group}={' | '.join(options(group))}")
    lines += ["", "keys and their defaults:", ""]
    lines.append(folder.joinpath("config.yaml").read_text().partition("\n\n")[2])
    for group in ("data", "model"):
        text = folder.joinpath(group, f"{chosen[group].name}.yaml").read_text()
        if text.startswith("# @package _global_"):
            lines += text.splitlines()
        else:
            lines.append(f"{group}:")
            lines += [f"  {line}" for line in text.splitlines()]
        lines.append("")
    return "\n".join(lines)
