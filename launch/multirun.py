"""`--multirun`: the command runs once for each point of a sweep, in a process of its own.

Under torchrun each rank starts such a process, and those of one run form a job.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table

from shardwright.conf.overrides import hydra_string
from shardwright.conf.schema import Config
from shardwright.documents import read_text, validated
from shardwright.errors import ShardwrightError, error_from_json, error_to_json, later_release_error
from shardwright.launch.arguments import Arguments
from shardwright.trainer.monitoring.run_folder import RunFolder, how_to_go_on
from shardwright.trainer.runtime.signals import STOPPED_STATUSES, noting_stop_signals
from shardwright.urls import join_url

Store = Any  # torch.distributed's, which the dry run must not import

_TRAINING = ("train", "tune")  # commands whose runs each get a folder
_INDEX = "multirun.json"
_GRACE_SECONDS = 15  # for a rank to end by itself once another has failed
_SHOWN_SCORES = ("loss", "auc", "rmse", "accuracy")


@dataclass(frozen=True)
class _Job:
    argv: list[str]
    swept: list[str]
    folder: str | None = None


@dataclass(frozen=True)
class _Index:
    """multirun.json: the swept overrides of folder 0, 1 and so on."""

    format_version: int
    runs: list[list[str]]


def run_or_sweep(
    command: str, purpose: str, argv: Sequence[str], work: Callable[[Config], int]
) -> int:
    """The frame of a command that needs no ranks. `work` gives a status."""
    arguments = Arguments(command, purpose, argv)
    if arguments.is_multirun:
        return multirun(arguments)
    config = arguments.config_or_show()
    if config is None:
        return 0
    arguments.warn_of_idle_overrides(config)
    return work(config)


def multirun(arguments: Arguments, store: Store | None = None) -> int:
    """Returns 0 if every run succeeded. One that fails does not keep the others from running."""
    first_rank = store is None or os.environ["RANK"] == "0"
    signals: list[int] = []
    statuses = []
    with contextlib.ExitStack() as cleanup:
        jobs = _agree_on_jobs(arguments, store, cleanup)
        cleanup.enter_context(noting_stop_signals(signals))
        for number, job in enumerate(jobs):
            if first_rank:
                title = f"Run {number + 1} of {len(jobs)}: {' '.join(job.swept)}"
                print(title, file=_notes(arguments), flush=True)
            command = [sys.executable, "-m", "shardwright.launch.cli", arguments.command]
            status = _run([*command, *job.argv], signals, store, f"multirun/{number}")
            statuses.append(status)
            if status > 128:
                break
    if first_rank:
        _show_results(jobs, statuses, _notes(arguments))
        if statuses[-1] > 128 and jobs[0].folder:
            _say_how_to_go_on(arguments, Path(jobs[0].folder))
    if store is not None:  # torchrun ends all ranks once one has failed
        _gather(store, "multirun/shown", 0)
    return max(statuses)


def _say_how_to_go_on(arguments: Arguments, first_folder: Path) -> None:
    """The run that stopped cannot know whether the sweep's own folder was named."""
    config = arguments.config(arguments.sweep()[0].overrides)
    if config.checkpoint.keep and not config.run_dir:
        print(how_to_go_on(first_folder.parent, was_named=False))


def _notes(arguments: Arguments) -> TextIO:
    """Where our own lines go. What other commands print may be JSON, or scores."""
    return sys.stdout if arguments.command in _TRAINING else sys.stderr


def _agree_on_jobs(
    arguments: Arguments, store: Store | None, cleanup: contextlib.ExitStack
) -> list[_Job]:
    """Rank 0 decides, since the time, the folder and shuffle() may differ between ranks."""
    if store is None:
        return _make_jobs(arguments, cleanup)
    if os.environ["RANK"] == "0":
        try:
            message: Any = list(map(asdict, _make_jobs(arguments, cleanup)))
        except ShardwrightError as error:
            message = error_to_json(error)
        store.set("multirun/jobs", json.dumps(message))
    message = json.loads(store.get("multirun/jobs"))
    if isinstance(message, dict):
        raise error_from_json(message)
    return [_Job(**fields) for fields in message]


def _make_jobs(arguments: Arguments, cleanup: contextlib.ExitStack) -> list[_Job]:
    """Every run's config is checked before the first starts."""
    points = arguments.sweep()
    configs = [arguments.config(point.overrides) for point in points]
    destinations = [config.to for config in configs if config.to]
    if len(set(destinations)) < len(destinations):
        raise ShardwrightError(f"to={destinations[0]}: each run of the sweep would overwrite it")
    if arguments.command not in _TRAINING:
        return [_Job([*arguments.yaml_flags, *point.overrides], point.swept) for point in points]
    folders = [config.run_dir for config in configs]
    if len(set(folders)) == 1:
        parent = RunFolder(folders[0] or time.strftime("multirun/%Y%m%d-%H%M%S"))
        cleanup.callback(parent.unlock)
        folders = list(_number_folders(parent, [point.swept for point in points]))
    elif None in folders or len(set(folders)) < len(folders):
        raise ShardwrightError("give one run_dir for the whole sweep, or another for each run")
    jobs = []
    for point, folder, mirror in zip(points, folders, _mirrors(configs, folders), strict=True):
        places = [f"run_dir={hydra_string(str(folder))}"]
        if mirror:
            places.append(f"checkpoint.mirror={hydra_string(mirror)}")
        jobs.append(_Job([*arguments.yaml_flags, *point.overrides, *places], point.swept, folder))
    return jobs


def _mirrors(configs: Sequence[Config], folders: Sequence[str | None]) -> list[str | None]:
    """Each run's checkpoint.mirror. Runs that shared one would resume each other's checkpoints."""
    mirrors = [config.checkpoint.mirror for config in configs]
    one_run_dir = len({config.run_dir for config in configs}) == 1
    if one_run_dir and len(set(mirrors)) == 1 and mirrors[0]:  # RUN_DIR/N goes to MIRROR/N
        return [join_url(mirrors[0], Path(str(folder)).name) for folder in folders]
    given = list(filter(None, mirrors))
    if len(set(given)) < len(given):
        raise ShardwrightError(
            "give one checkpoint.mirror and one run_dir for the whole sweep, or another mirror for "
            "each run"
        )
    return mirrors


def _number_folders(parent: RunFolder, points: Sequence[list[str]]) -> list[str]:
    """A point keeps its folder when the sweep is later reordered, or given more values."""
    path = parent.path / _INDEX
    runs: list[list[str]] = []
    if path.exists():
        try:
            fields = json.loads(read_text(str(path), "run_dir"))
        except json.JSONDecodeError:
            fields = None
        index = validated(_Index, fields, f"run_dir: {path} is malformed")
        if index.format_version > 1:
            raise later_release_error(path)
        runs = index.runs
    for swept in map(sorted, points):
        if swept not in runs:
            runs.append(swept)
    parent.write(_INDEX, json.dumps(asdict(_Index(1, runs)), indent=1) + "\n")
    return [str(parent.path / str(runs.index(sorted(swept)))) for swept in points]


def _run(command: list[str], signals: list[int], store: Store | None, key: str) -> int:
    """The status over all ranks: 0, 1, or 128 plus the signal that asked for a stop."""
    environment = dict(os.environ)
    if store is not None:  # the store outlives each run, so the run's rank 0 must not open one
        environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    forwarded = 0
    deadline = None
    with subprocess.Popen(command, env=environment) as child:
        while child.poll() is None:
            time.sleep(0.05)
            if len(signals) > forwarded:
                child.send_signal(signals[forwarded])
                forwarded += 1
            if store is not None and deadline is None and store.check([f"{key}/failed"]):
                deadline = time.monotonic() + _GRACE_SECONDS
            if deadline is not None and time.monotonic() > deadline:
                child.kill()
    status = 128 + signals[0] if signals else child.returncode
    if status < 0 and deadline is None:
        print(f"error: the run was ended by {signal.Signals(-status).name}", file=sys.stderr)
    if status not in (0, *STOPPED_STATUSES):
        status = 1
    if store is None:
        return status
    if status == 1:
        store.set(f"{key}/failed", "")
    return max(_gather(store, f"{key}/status", status))


def _gather(store: Store, key: str, value: int) -> list[int]:
    """Every rank's value. Rank 0 returns last, since the store may live in its process."""
    ranks = range(int(os.environ["WORLD_SIZE"]))
    store.set(f"{key}/{os.environ['RANK']}", str(value))
    values = list(map(int, store.multi_get([f"{key}/{rank}" for rank in ranks])))
    if store.add(f"{key}/read", 1) == len(ranks):
        store.set(f"{key}/all read", "")
    if os.environ["RANK"] == "0":
        store.wait([f"{key}/all read"])
    return values


def _show_results(jobs: Sequence[_Job], statuses: Sequence[int], file: TextIO) -> None:
    rows = []
    for job, status in zip(jobs, statuses, strict=False):  # a stop leaves the last ones out
        row = {"folder": job.folder} if job.folder else {}
        for override in job.swept:
            key, _, value = override.partition("=")
            row[key.lstrip("+")] = value
        row["result"] = {0: "done", 1: "failed"}.get(status, "stopped")
        if job.folder and status == 0:
            summary = json.loads((Path(job.folder).expanduser() / "summary.json").read_text())
            scores = {name: summary["eval"].get(name) for name in _SHOWN_SCORES}
            row |= {name: f"{score:.4f}" for name, score in scores.items() if score is not None}
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(row.get(column, "") for column in columns))
    print(file=file)
    Console(file=file, highlight=False, markup=False, emoji=False, width=1000).print(table)
