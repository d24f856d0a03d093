"""The setup for each kind of model."""

from shardwright.conf.schema import Config
from shardwright.planner.io.workload import read_workload
from shardwright.planner.specs.job import DenseModel
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint
from shardwright.trainer.data.click import summary
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.tasks.bert.spec import bert_setup
from shardwright.trainer.tasks.click.spec import click_setup
from shardwright.trainer.tasks.spec import Setup


def open_setup(config: Config, reuse: Reuse | None = None, *, quiet: bool = False) -> Setup:
    """Prepares the data if need be, and unless `quiet` says what was found in it."""
    if config.planner.tables is not None:
        tables, constraints = read_workload(config.planner.tables)
        return Setup(tables, DenseModel(), config.train.batch_size, 0, 0, constraints=constraints)
    if reuse is None and config.checkpoint.warm_start:
        reuse = Reuse(
            find_checkpoint(config.checkpoint.warm_start, "checkpoint.warm_start") / "assets"
        )
    if config.model.name == "bert":
        return bert_setup(config, reuse)
    setup = click_setup(config, reuse)
    if setup.assets and not quiet:
        summary.show(setup.assets[0].parent)
    return setup
