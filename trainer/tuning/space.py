"""Finds what a search varies, in the folder of its task."""

from functools import partial

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.trainer.catalogue import has_task_module, load_task_spec, task_module
from shardwright.trainer.tasks.search_space import Space
from shardwright.trainer.tasks.spec import TaskSpec


def space_for(config: Config, spec: TaskSpec, given: set[str]) -> Space:
    """Without the `given` keys, which the user has set."""
    if not has_task_module(config, "space"):
        raise ShardwrightError(
            f"`tune` does not search model={config.model.name}: sweep it with `train --multirun`"
        )
    load_spec = partial(load_task_spec, quiet=True)
    space: Space = task_module(config, "space").space_for(config, spec, given, load_spec)
    return space
