"""Say what each rank will hold, without starting any."""

import sys
from collections.abc import Sequence

from rich.console import Console

from shardwright.launch.arguments import read_config
from shardwright.planner.report import describe
from shardwright.planner.search import make_plan
from shardwright.trainer.models.catalogue import open_setup
from shardwright.trainer.setup import describe_cluster, describe_job


def main(argv: Sequence[str]) -> int:
    config = read_config("plan", __doc__, argv)
    if config is not None:
        setup = open_setup(config)
        cluster = describe_cluster(config)
        plan = make_plan(describe_job(config, setup, cluster.world_size), cluster)
        if config.output == "json":
            sys.stdout.write(plan.to_json())
        else:
            Console(highlight=False).print(describe(plan))
    return 0
