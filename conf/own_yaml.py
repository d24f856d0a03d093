"""A user's own YAML files: `--config-dir`, `--config-path` and `--config-name`.

Hydra searches our folder first and the user's next, so in a defaults list `config` is always ours.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwright.conf.overrides import hydra_string
from shardwright.documents import read_text
from shardwright.errors import ShardwrightError, suggest

_OURS = "config"
_PRIMARY = "_own_config_"  # names in Hydra's ConfigStore
_OUR_KEYS = "_our_keys_"


@dataclass(frozen=True)
class OwnYaml:
    """The default stands for no files."""

    folders: tuple[Path, ...] = ()  # searched for the options of groups, and for included files
    primary: Path | None = None
    # The fields of the primary file, and then those of each file that it includes by name.
    documents: dict[Path, dict[str, Any]] = field(default_factory=dict)

    def options(self, group: str) -> list[str]:
        """The choices for a config group: ours and the user's."""
        files = [file for folder in self.folders for file in folder.glob(f"{group}/*.yaml")]
        ours = resources.files("shardwright.conf").joinpath(group)
        names = [file.name for file in (*(ours.iterdir() if ours.is_dir() else ()), *files)]
        return sorted({name.removesuffix(".yaml") for name in names if name.endswith(".yaml")})

    def defaults(self) -> list[Any]:
        """The entries of all the documents' defaults lists."""
        return [entry for fields in self.documents.values() for entry in fields.get("defaults", [])]

    def hydra_arguments(self) -> tuple[str, list[str]]:
        """The name of the primary config, and the overrides that let Hydra find the files."""
        if not self.folders:
            return _OURS, []
        paths = ",".join(hydra_string(f"file://{path}") for path in self.folders)
        overrides = [f"hydra.searchpath=[{paths}]"]
        if self.primary is None:
            return _OURS, overrides
        ConfigStore.instance().store(_PRIMARY, self._primary_over_ours(self.primary))
        return _PRIMARY, overrides

    def _primary_over_ours(self, primary: Path) -> dict[str, Any]:
        """The primary file, which lies over our defaults whether or not it names them."""
        fields = self.documents[primary]
        defaults = list(fields.get("defaults", []))
        if "_self_" not in defaults:
            overriding = [entry for entry in defaults if _overrides(entry)]  # these must be last
            defaults = [entry for entry in defaults if not _overrides(entry)]
            defaults += ["_self_", *overriding]
        if any(_included(entry) == _OURS for entry in self.defaults()):
            return fields | {"defaults": defaults}
        ours = yaml.safe_load(
            resources.files("shardwright.conf").joinpath("config.yaml").read_text()
        )
        chosen = {chosen_group(entry) for entry in self.defaults() if not _overrides(entry)}
        missing = []
        for entry in ours.pop("defaults"):
            group = chosen_group(entry)
            if group and group not in chosen:
                # The config.yaml of a run has no defaults list, and names its choices.
                section = fields.get(group)
                name = section.get("name") if isinstance(section, dict) else None
                missing.append({group: name} if name in self.options(group) else entry)
        ConfigStore.instance().store(_OUR_KEYS, ours)
        return fields | {"defaults": [_OUR_KEYS, *missing, *defaults]}

    def chosen_files(self, choices: dict[str, str | None]) -> list[Path]:
        """The user's files among the options that Hydra chose. It raises if one of ours hid one."""
        files = []
        for group, option in choices.items():
            name = f"{group}/{option}.yaml"
            ours = resources.files("shardwright.conf").joinpath(name)
            if file := _find(name, self.folders):
                if ours.is_file() and ours.read_bytes() != file.read_bytes():
                    raise ShardwrightError(
                        f"{file} has the name of our own {group}={option}: rename it"
                    )
                files.append(file)
        return files

    def with_names(self, error: ShardwrightError) -> ShardwrightError:
        """The error, with the files' names for those that Hydra knows them by."""
        text = str(error).replace(_PRIMARY, str(self.primary))
        return ShardwrightError(text.replace(_OUR_KEYS, _OURS))


def find_own_yaml(path: str | None, directory: str | None, name: str | None) -> OwnYaml:
    """From `--config-path`, `--config-dir` and `--config-name`.

    As in Hydra, a path without a name stands for its config.yaml, and a directory without a name
    only adds options to groups. A name alone is looked for from the working directory.
    """
    folders = []
    for flag, text in (("--config-path", path), ("--config-dir", directory)):
        if text is not None:
            folders.append(Path(text).expanduser().absolute())
            if not folders[-1].is_dir():
                advice = ". A file is given as --config-name." if folders[-1].exists() else ""
                raise ShardwrightError(f"{flag}: '{text}' is no folder{advice}")
    if name is None and path is None:
        return OwnYaml(tuple(folders))
    name = name or _OURS
    searched = folders or [Path.cwd()]
    primary = _find(str(Path(name).expanduser()), searched)
    if primary is None:
        if name == _OURS and path is None:
            return OwnYaml(tuple(folders))
        names = [file.stem for folder in searched for file in sorted(folder.glob("*.yaml"))]
        advice = suggest(name, names) if names else "--config-dir names the folder."
        where = " or ".join(map(str, searched))
        raise ShardwrightError(f"--config-name: there is no '{name}' in {where}. {advice}")
    folders = folders or [primary.parent]
    documents: dict[Path, dict[str, Any]] = {}
    _read_with_includes(primary, folders, documents)
    return OwnYaml(tuple(folders), primary, documents)


def _read_with_includes(
    file: Path,
    folders: Sequence[Path],
    documents: dict[Path, dict[str, Any]],
    including: tuple[Path, ...] = (),
) -> None:
    if file in including:
        raise ShardwrightError(f"{file} includes itself, through its defaults list")
    documents[file] = read_yaml(file)
    for entry in documents[file].get("defaults", []):
        name = _included(entry)
        if name and name != _OURS and (included := _find(name, folders)):
            _read_with_includes(included, folders, documents, (*including, file))


def read_yaml(file: Path) -> dict[str, Any]:
    """The file's fields, with interpolations left as they are."""
    text = read_text(str(file), "--config-name")
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        if node is not None and not isinstance(node, yaml.MappingNode):
            raise ShardwrightError(f"{file} must hold keys and values, as in `seed: 1`")
        fields = OmegaConf.to_container(OmegaConf.create(text))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise explain_yaml_error(error, file) from None
    assert isinstance(fields, dict)
    if not isinstance(fields.get("defaults", []), list):
        raise ShardwrightError(f"{file}: `defaults` must be a list, as in [config, _self_]")
    return {str(key): value for key, value in fields.items()}


def explain_yaml_error(error: Exception, file: Path | None) -> ShardwrightError:
    """One line, which names the place. `file` is taken if the error names none."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        name = file if mark.name.startswith("<") else mark.name  # PyYAML's name for a string
        return ShardwrightError(f"{name}, line {mark.line + 1}: {error.problem}")
    where = [file or "a YAML file", getattr(error, "full_key", None)]
    reason = str(error).partition("\n")[0]
    return ShardwrightError(": ".join(map(str, filter(None, [*where, reason]))))


def chosen_group(entry: Any) -> str | None:
    """The group that an entry of a defaults list chooses from, as `data` in `- data: table`."""
    if not isinstance(entry, dict) or not entry:
        return None
    return str(next(iter(entry))).rpartition(" ")[2].lstrip("/")


def _overrides(entry: Any) -> bool:
    return isinstance(entry, dict) and any(str(key).startswith("override ") for key in entry)


def _included(entry: Any) -> str | None:
    """The file that an entry of a defaults list names, as `base` in `- base`."""
    if not isinstance(entry, str) or entry == "_self_":
        return None
    return entry.partition("@")[0].lstrip("/").removesuffix(".yaml")


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    file_name = name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
    return next((folder / file_name for folder in folders if (folder / file_name).is_file()), None)
