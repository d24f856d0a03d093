"""Say what each rank will hold, without starting any."""

import sys
from collections.abc import Sequence

from rich.console import Console

from shardwright.launch.arguments import read_config
from shardwright.planner.report import describe
from shardwright.planner.search import make_plan
from shardwright.trainer.models.click_setup import click_setup, open_clicks
from shardwright.trainer.setup import describe_cluster, describe_job


def main(argv: Sequence[str]) -> int:
    config = read_config("plan", __doc__, argv)
    if config is not None:
        setup = click_setup(config.model, open_clicks(config))
        cluster = describe_cluster(config)
        plan = make_plan(describe_job(config, setup, cluster.world_size), cluster)
        if config.output == "json":
            sys.stdout.write(plan.to_json())
        else:
            Console(highlight=False).print(describe(plan))
    return 0
