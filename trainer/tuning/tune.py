"""The whole of `shardwright tune`: search, and then train the winner as an ordinary run."""

import contextlib
import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from shardwright.conf.compose import given_keys
from shardwright.conf.data_schema import MOVABLE_KEYS
from shardwright.conf.keys import flat_fields
from shardwright.conf.overrides import key_of
from shardwright.conf.own_yaml import OwnYaml
from shardwright.conf.schema import Config
from shardwright.conf.stored import to_fields
from shardwright.errors import ShardwrightError, counted
from shardwright.file_io import file_errors
from shardwright.host import host_memory
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.monitoring.run_folder import RunFolder, how_to_go_on, writing
from shardwright.trainer.planning import describe_cluster, plan_for
from shardwright.trainer.run import train
from shardwright.trainer.runtime.signals import noting_stop_signals
from shardwright.trainer.tasks.search_space import Space
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.tuning import journal as journals
from shardwright.trainer.tuning.journal import MOST_AT_ONCE
from shardwright.trainer.tuning.search import Budget, Search, describe_trial
from shardwright.trainer.tuning.space import space_for
from shardwright.trainer.tuning.split import cut
from shardwright.trainer.tuning.trial import Setup
from shardwright.trainer.tuning.workers import InTurn, SideBySide, Workers

_DECIDING_KEYS = ("seed", "data.", "model.", "task.", "train.", "optim.")


def tune(
    config: Config, comm: Communicator, overrides: Sequence[str], own: OwnYaml, flags: Sequence[str]
) -> int:
    """Collective. `config` is what `overrides` and `own` give, and `flags` name `own`'s files."""
    with contextlib.ExitStack() as cleanup:
        folder = None
        with comm.raising_on_all_ranks():
            if comm.rank == 0:
                folder = RunFolder(config.run_dir)
                cleanup.callback(folder.unlock)
        run_dir = comm.broadcast_text(str(folder.path) if folder else "")
        go_on = how_to_go_on(run_dir, was_named=bool(config.run_dir))
        signals: list[int] = []
        search = _set_up(config, comm, overrides, own, folder, run_dir, signals)
        journal = search.journal
        if journal.winner is None:
            cleanup.enter_context(noting_stop_signals(signals))
            with contextlib.closing(_workers(config, comm, search)) as workers:
                _say(comm, _opening(search, workers))
                journal.winner = search.run(workers)
            search.record("")
            if journal.winner is None:
                _say(comm, f"Stopped after {counted(len(journal.trials), 'trial')}. {go_on}")
                return 128 + int(comm.all_gather_ints([max(signals, default=0)]).max())
        else:
            _say(comm, "The search has ended already. A longer one needs a new run_dir.")
    search.setup.split.remove_files()
    winner = journal.winner
    _say(
        comm,
        f"Trial {winner.number + 1} wins, with {describe_trial(winner)} on the validation rows:\n"
        f"  {shlex.join(winner.overrides)}",
    )
    status = train(replace(search.setup.config(winner.overrides), run_dir=run_dir), comm)
    if status == 0:
        kept = [each for each in overrides if key_of(each).split(".")[0] not in ("run_dir", "tune")]
        command = shlex.join(["shardwright", "train", *flags, *kept, *winner.overrides])
        _say(comm, f"To train the winner again:\n  {command}")
    elif not config.run_dir:
        _say(comm, go_on)
    return status


def _set_up(
    config: Config,
    comm: Communicator,
    overrides: Sequence[str],
    own: OwnYaml,
    folder: RunFolder | None,
    run_dir: str,
    signals: list[int],
) -> Search:
    """Prepare the data, and begin the journal or read it. Only rank 0 has `folder`."""
    if config.checkpoint.continue_from:
        raise ShardwrightError(
            "`tune` starts each trial anew: give checkpoint.warm_start, not continue_from"
        )
    spec = load_task_spec(config, with_notes=False)
    given = given_keys(overrides, own)
    for key in ("target", "patience"):
        if getattr(config.train, key) is not None and f"train.{key}" in given:
            effect = "choose by the held-out rows, which `tune` scores only once"
            if spec.validation_rows is not None:
                effect = "stop the final run, but no trial"
            raise ShardwrightError(
                f"train.{key} would {effect}. Leave it out: the search chooses the epochs."
            )
    space = space_for(config, spec, given)
    with comm.raising_on_all_ranks():
        text = ""
        if folder:
            settings = _settings(config, spec, space)
            text = journals.open_journal(folder.path, settings).to_json()
            with writing(folder.path / journals.FILE):
                (folder.path / journals.FILE).parent.mkdir(exist_ok=True)
        split = cut(config, spec, Path(run_dir))
    journal = journals.from_json(comm.broadcast_text(text))
    setup = Setup(list(overrides), own, space, split, config.seed)

    def record(line: str) -> None:
        with comm.raising_on_all_ranks():
            if folder:
                folder.write(journals.FILE, journal.to_json())
                if line:
                    _say(comm, line)

    process_started = psutil.Process().create_time()
    return Search(
        setup=setup,
        budget=Budget.of(config.tune, spec.train_rows, space.budget),
        journal=journal,
        comm=comm,
        started=process_started - journal.seconds,
        preparing_seconds=time.time() - process_started,
        interrupted=lambda: bool(signals),
        record=record,
    )


def _settings(config: Config, spec: TaskSpec, space: Space) -> dict[str, Any]:
    """What must stay the same for a search to be resumed."""
    fields = {
        key: value
        for key, value in flat_fields(to_fields(config)).items()
        if key.startswith(_DECIDING_KEYS) and key not in MOVABLE_KEYS
    }
    searched = {f"the range of {name}": list(values) for name, values in space.dimensions.items()}
    return (
        fields
        | searched
        | {"the data's digest": spec.digest, "what is searched": [*space.dimensions]}
    )


def _workers(config: Config, comm: Communicator, search: Search) -> Workers:
    """A lone CPU rank runs as many trials at once as it has threads, and memory."""
    if comm.size == 1 and comm.device.type == "cpu":
        spec = load_task_spec(config, quiet=True)
        most = min(MOST_AT_ONCE, torch.get_num_threads(), search.budget.trials)
        for count in range(most, 1, -1):
            share = host_memory() // count
            if _fits(config, spec, share // 2):  # a trial's tables may be wider than the config's
                return SideBySide(replace(search.setup, memory_share=share), config.cluster, count)
    return InTurn(search.setup, comm, search.interrupted)


def _fits(config: Config, spec: TaskSpec, memory: int) -> bool:
    cluster = replace(config.cluster, memory_per_rank=(memory,), disk_per_rank=None)
    config = replace(config, cluster=cluster)
    try:
        plan_for(config, spec, describe_cluster(config, 1))
    except ShardwrightError:
        return False
    return True


def _opening(search: Search, workers: Workers) -> str:
    split = search.setup.split
    limits = [counted(search.budget.trials, "trial")]
    if math.isfinite(search.budget.seconds):
        limits.append(f"{search.budget.seconds / 60:.1f} minutes")
    text = (
        f"Searching {', '.join(search.setup.space.dimensions) or 'nothing, since all is set'}.\n"
        f"Up to {' or '.join(limits)}, {workers.count} at a time. {split.describe()}"
    )
    if search.journal.trials:
        text += f"\nResumed after {counted(len(search.journal.trials), 'trial')}."
    return text


def _say(comm: Communicator, text: str) -> None:
    if comm.rank == 0:
        with file_errors("cannot write to standard output"):
            print(text, flush=True)
