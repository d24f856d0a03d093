"""Finds the task that a config asks for, among the folders of trainer/tasks/.

The modules of a task's folder, of which only `spec` must do without torch:

spec    `load_spec`; `DATA`, the kinds of data that the task trains on; `WRITTEN_BY`, the command
        that writes its outputs; and optionally the function of `TakesTables`
task    `build_task`, which gives a `Task`
export  `export`, and optionally the function of `WritesDeltas`
space   `space_for`; a task that cannot be tuned has no such module
"""

import importlib
import importlib.util
import pkgutil
import sys
from dataclasses import replace
from types import ModuleType

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.planner.io.workload import read_workload
from shardwright.planner.specs.job import DenseModel
from shardwright.trainer import tasks
from shardwright.trainer.checkpoint.earlier_run import reuse_for, with_earlier_roles
from shardwright.trainer.checkpoint.saved_runs import own_assets
from shardwright.trainer.checkpoint.trusted_code import check_sources
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.remote.downloads import with_local_data
from shardwright.trainer.tasks.spec import SpecRequest, TakesTables, TaskSpec


def task_module(config: Config, name: str) -> ModuleType:
    """The module `name` in the folder of the task that trains on the config's data."""
    return importlib.import_module(f"{_task_package(config)}.{name}")


def has_task_module(config: Config, name: str) -> bool:
    return importlib.util.find_spec(f"{_task_package(config)}.{name}") is not None


def _task_package(config: Config) -> str:
    for folder in pkgutil.iter_modules(tasks.__path__, f"{tasks.__name__}."):
        if folder.ispkg:
            spec = importlib.import_module(f"{folder.name}.spec")
            if isinstance(config.data, spec.DATA):
                return folder.name
    raise AssertionError(f"no task trains on data={config.data.name}")


def load_task_spec(
    config: Config, reuse: Reuse | None = None, *, quiet: bool = False, with_notes: bool = True
) -> TaskSpec:
    """Prepares the data if need be, and unless `quiet` says what it holds."""
    if config.planner.tables is not None:
        return _workload_spec(config, config.planner.tables, quiet=quiet)
    if reuse is None:
        check_sources(config)
        reuse = reuse_for(config)
        config = with_earlier_roles(config, reuse)
    config = with_local_data(config, "input" if reuse and reuse.scoring else "data.path")
    resumed_assets = None if reuse else own_assets(config.run_dir)
    request = SpecRequest(reuse, resumed_assets, quiet=quiet, with_notes=with_notes)
    spec: TaskSpec = task_module(config, "spec").load_spec(config, request)
    return spec


def _workload_spec(config: Config, path: str, *, quiet: bool) -> TaskSpec:
    """The tables of a file, alone or under the dense part of the config's model."""
    workload = read_workload(path)
    if not quiet:
        for warning in workload.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    spec = TaskSpec((), DenseModel(), train_rows=0, eval_rows=0, data_bytes=0)
    if config.planner.dense:
        module = task_module(config, "spec")
        if not isinstance(module, TakesTables):
            raise ShardwrightError(
                f"model={config.model.name} cannot take tables from a file: set planner.dense=false"
            )
        spec = module.spec_over_tables(config, workload.tables)
    return replace(spec, train_rows=config.train.batch_size, **workload._asdict())
