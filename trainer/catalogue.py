"""The `TaskSpec` for each kind of model."""

import contextlib

from shardwright.conf.schema import Config
from shardwright.planner.io.workload import read_workload
from shardwright.planner.specs.job import DenseModel
from shardwright.trainer.checkpoint.saved_runs import own_assets, warm_start_assets
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.click.prepared import read_encoding
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.tasks.bert.spec import bert_spec
from shardwright.trainer.tasks.click.spec import click_spec
from shardwright.trainer.tasks.spec import TaskSpec


def load_task_spec(
    config: Config, reuse: Reuse | None = None, *, quiet: bool = False, with_notes: bool = True
) -> TaskSpec:
    """Prepares the data if need be, and unless `quiet` says what it holds: see `summary.show`."""
    if config.planner.tables is not None:
        tables, constraints = read_workload(config.planner.tables)
        return TaskSpec(
            tables,
            DenseModel(),
            train_rows=config.train.batch_size,
            eval_rows=0,
            data_bytes=0,
            constraints=constraints,
        )
    if reuse is None and config.checkpoint.warm_start:
        reuse = Reuse(warm_start_assets(config))
    if config.model.name == "bert":
        return bert_spec(config, reuse)
    if reuse:
        spec = click_spec(config, reuse)
    else:
        spec = click_spec(config, rules=_rules_of(config.run_dir))
    if spec.assets and not quiet:
        summary.show(spec.assets[0].parent, with_notes=with_notes)
    return spec


def _rules_of(run_dir: str | None) -> int:
    """The version of the rules for ids that the run began with, or for a new run the latest."""
    if assets := own_assets(run_dir):
        with contextlib.suppress(FileNotFoundError, KeyError):  # other data, which a resume refuses
            return read_encoding(assets).rules
    return LATEST
