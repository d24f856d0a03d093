"""The command line that all commands share: Hydra's overrides and flags."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import resources
from typing import NoReturn

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwright.conf.compose import compose_yaml, load_config
from shardwright.conf.effects import idle_overrides
from shardwright.conf.keys import GROUPS
from shardwright.conf.overrides import key_of
from shardwright.conf.own_yaml import OwnYaml, find_own_yaml
from shardwright.conf.schema import Config
from shardwright.conf.sweep import SweepPoint, expand
from shardwright.errors import ShardwrightError
from shardwright.urls import refuse_credentials

# These commands read a trained run.
_ON_A_RUN = ("evaluate", "predict", "recommend", "export", "report")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ShardwrightError(f"{message}. Settings are given as key=value: see --help.")


class Arguments:
    """A command line that has been parsed."""

    def __init__(self, command: str, purpose: str, argv: Sequence[str]) -> None:
        self.command = command
        for argument in argv:
            refuse_credentials(re.split("[=:]", argument)[0], argument)
        self._parser = _make_parser(command, purpose)
        self._flags = flags = self._parser.parse_intermixed_args(argv)
        self.overrides: list[str] = flags.overrides
        if command == "plan" or not flags.multirun:  # 1,2,4 is then the list, which `plan` compares
            pattern = r"^(cluster\.world_size)=(\d+(,\d+)+)$"
            self.overrides = [re.sub(pattern, r"\1=[\2]", each) for each in self.overrides]
        self.own = find_own_yaml(flags.config_path, flags.config_dir, flags.config_name)
        self.yaml_flags = [
            f"--config-{kind}={value}"
            for kind in ("path", "dir", "name")
            if (value := getattr(flags, f"config_{kind}")) is not None
        ]

    @property
    def is_multirun(self) -> bool:
        return bool(self._flags.multirun and not (self._flags.help or self._flags.cfg))

    def config(self, overrides: Sequence[str]) -> Config:
        if self.command in _ON_A_RUN:
            overrides = _overrides_for_a_run(overrides)
        return load_config(overrides, self.own)

    def config_or_show(self, *, quiet: bool = False) -> Config | None:
        """The command's config, or None if it only asked for something to be printed."""
        text = self.text_to_show()
        if text is None:
            return self.config(self.overrides)
        if not quiet:
            sys.stdout.write(text)
        return None

    def warn_of_idle_overrides(self, config: Config) -> None:
        for sentence in idle_overrides(self.command, self.overrides, config):
            print(f"warning: {sentence}", file=sys.stderr)

    def sweep(self) -> list[SweepPoint]:
        """Each run of `--multirun`, over the command line and the files' hydra.sweeper.params."""
        overrides = [re.sub(r"^hydra\.sweep\.dir=", "run_dir=", each) for each in self.overrides]
        first = expand(overrides, self.own)[0].overrides
        params = compose_yaml(first, self.own, with_hydra=True).hydra.sweeper.get("params") or {}
        typed = set(map(key_of, overrides))
        in_files = [f"{key}={value}" for key, value in params.items() if key_of(key) not in typed]
        return expand([*in_files, *overrides], self.own)

    def text_to_show(self) -> str | None:
        """What `--help` or `--cfg` asks for."""
        flags = self._flags
        if not (flags.help or flags.cfg):
            return None
        points = self.sweep() if flags.multirun else [SweepPoint(self.overrides, [])]
        if flags.help:
            return self._parser.format_help() + _settings_help(points[0].overrides, self.own)
        if len(points) == 1:
            return _config_text(flags, points[0].overrides, self.own)
        return "".join(
            f"--- # {' '.join(point.swept)}\n{_config_text(flags, point.overrides, self.own)}"
            for point in points
        )


def _make_parser(command: str, purpose: str) -> Parser:
    parser = Parser(prog=f"shardwright {command}", description=purpose, add_help=False)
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
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as over seed=0,1,2")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="a YAML file of your own")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of such files")
    parser.add_argument("-cp", "--config-path", metavar="DIR", help="the same, with a config.yaml")
    return parser


def _config_text(arguments: argparse.Namespace, overrides: Sequence[str], own: OwnYaml) -> str:
    """What `--cfg` prints."""
    config = compose_yaml(overrides, own, with_hydra=arguments.cfg != "job")
    package = arguments.package
    if not package and arguments.cfg == "hydra":
        package = "hydra"
    selected = OmegaConf.select(config, package, default=None) if package else config
    if selected is None:
        raise ShardwrightError(f"the config has no part '{package}'")
    if not OmegaConf.is_config(selected):
        return f"{selected}\n"
    try:
        return OmegaConf.to_yaml(selected, resolve=arguments.resolve and arguments.cfg == "job")
    except OmegaConfBaseException as error:
        raise ShardwrightError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _overrides_for_a_run(overrides: Sequence[str]) -> list[str]:
    """The model and how its data is read come from the run.

    `data.path` stands for `input`, and `data.cache_dir` for `input_cache_dir`.
    """
    overrides = [re.sub(r"^data\.(eval_)?path=", "input=", override) for override in overrides]
    overrides = [re.sub(r"^data\.cache_dir=", "input_cache_dir=", each) for each in overrides]
    names_a_class = "model._target_" in map(key_of, overrides)  # its keys may be repeated too
    for override in overrides:
        section = re.match(r"[+~]*(data|model|train|optim|seed|experiment)\b", override)
        if section and not (section[1] == "model" and names_a_class):
            raise ShardwrightError(
                f"{override}: this comes from the run. New rows go in input=FILE."
            )
    return overrides


def _settings_help(overrides: Sequence[str], own: OwnYaml) -> str:
    """The groups, and the commented YAML of the defaults and of the chosen data and model."""
    folder = resources.files("shardwright.conf")
    chosen = compose_yaml(overrides, own)
    lines = ["", "groups:"]
    for group in GROUPS:
        prefix = "+" if group == "experiment" else ""
        lines.append(f"  {prefix}{group}={' | '.join(own.options(group))}")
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
