"""The frame of a command that runs on ranks: under torchrun, starting torchrun, or alone."""

import gc
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.launch import failure
from shardwright.launch.arguments import Arguments
from shardwright.launch.multirun import multirun


def under_torchrun() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ


def run_on_ranks(
    command: str, purpose: str, argv: Sequence[str], work: str | Callable[..., int]
) -> int:
    """Run `work`, a function that takes the config and a communicator, and gives a status.

    Given as module:function it is imported late, since torch takes seconds and --help or a
    mistyped key should not.
    """
    launched = under_torchrun()
    store = None
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # else a lost rank prints a C++ stack
    gc.disable()  # imports take a fifth longer with it, and leave little garbage
    try:
        if launched:
            from shardwright.trainer.runtime.devices import open_store

            store = open_store()
        arguments = Arguments(command, purpose, argv)
        if arguments.is_multirun:
            return _end(multirun(arguments, store), launched)
        config = arguments.config_or_show(quiet=launched and os.environ["RANK"] != "0")
        if config is None:
            return 0
        if config.planner.tables or isinstance(config.cluster.world_size, tuple):
            raise ShardwrightError(
                "planner.tables and several world sizes are for `shardwright plan`"
            )
        if not launched:
            count = _ranks_to_start(config)
            if count > 1:
                from shardwright.launch.torchrun import start_ranks

                return start_ranks(f"shardwright.launch.{command}", count, argv)
        if not launched or os.environ["RANK"] == "0":
            arguments.warn_of_idle_overrides(config)
        from shardwright.trainer.runtime import devices

        function = pkgutil.resolve_name(work) if isinstance(work, str) else work
        gc.freeze()
        gc.enable()
        status = function(config, devices.join(config.cluster, store))
        sys.stdout.flush()  # a full disk shows only now
        devices.leave()
    except (Exception, KeyboardInterrupt) as error:
        failure.report(error, store)
        return _end(1, launched)
    return _end(status, launched)


def _end(status: int, launched: bool) -> int:
    """A rank exits at once. Tearing gloo down can deadlock, the more so with collectives open."""
    gc.enable()
    if launched:
        sys.stdout.flush()
        os._exit(status)
    return status


def _ranks_to_start(config: Config) -> int:
    if isinstance(config.cluster.world_size, int):
        return config.cluster.world_size
    from shardwright.trainer.catalogue import load_task_spec
    from shardwright.trainer.planning import world_size_of

    return world_size_of(config, lambda: load_task_spec(config, quiet=True))
