"""Files that are missing, cut short or on a full disk, and commands in the test's own process."""

import contextlib
import io
import os
import resource
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch

from shardwright.conf.compose import load_config
from shardwright.errors import ShardwrightError
from shardwright.launch import report
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference import scoring
from shardwright.trainer.inference.export import export
from shardwright.trainer.run import train

ROWS = [f"{index % 3 % 2},u{index * 7 % 23},{index % 11}\n" for index in range(60)]


def write_table(path, rows=ROWS):
    path.write_text("y,user,x\n" + "".join(rows))


def training(folder):
    """The overrides of a run of three steps on folder/rows.csv."""
    return [
        *("data=table", f"data.path={folder}/rows.csv", f"data.cache_dir={folder}/cache"),
        *("data.label=y", "data.categorical=user", "data.numeric=x", "train.batch_size=18"),
        *("model.dim=4", "model.bottom=[]", "model.top=[4]", "train.log_every=1"),
    ]


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def remove(path):
    path.unlink()


@contextlib.contextmanager
def files_of_at_most(size):
    """Writes beyond it fail as on a full disk, in this process and in those that it starts."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def _mounted(folder, *arguments):
    if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def read_only(folder):
    """By a mount, since permissions do not bind root."""
    return _mounted(folder, "--bind", "-r", folder)


def small_disk(folder, size):
    """Makes the folder a file system of its own, of a size such as "64k"."""
    return _mounted(folder, "-t", "tmpfs", "-o", f"size={size}", "tmpfs")


def outcome(rank, size, command, overrides, largest_file=resource.RLIM_INFINITY):
    """For `Pool.run`: the command's error message, or None if it succeeds."""
    on_ranks = {"train": train, "evaluate": scoring.evaluate, "predict": scoring.predict}
    # pytest collects output in files, which the limit would bind too.
    output, errors = io.StringIO(), io.StringIO()
    try:
        with files_of_at_most(largest_file), redirect_stdout(output), redirect_stderr(errors):
            if command == "report":
                report.main(overrides)
            elif command == "export":
                export(load_config(overrides))
            else:
                on_ranks[command](load_config(overrides), Communicator(torch.device("cpu")))
    except ShardwrightError as error:
        return str(error)
    finally:
        sys.stdout.write(output.getvalue())
        sys.stderr.write(errors.getvalue())
    return None
