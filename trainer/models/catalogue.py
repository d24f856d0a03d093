"""The setup for each kind of model."""

from shardwright.conf.schema import Config
from shardwright.planner.job import DenseModel
from shardwright.planner.workload import read_workload
from shardwright.trainer.models.bert_setup import bert_setup
from shardwright.trainer.models.click_setup import click_setup
from shardwright.trainer.setup import Setup


def open_setup(config: Config) -> Setup:
    """Prepares the data if need be."""
    if config.planner.tables is not None:
        tables, constraints = read_workload(config.planner.tables)
        return Setup(tables, DenseModel(), config.train.batch_size, 0, 0, constraints=constraints)
    return bert_setup(config) if config.model.name == "bert" else click_setup(config)
