"""Real processes that start at once: forks of a server that has the large libraries loaded."""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "shardwright.trainer.run",
        "torch.distributed.checkpoint.state_dict",
        "shardwright.trainer.monitoring.tensorboard",
        "shardwright.launch.train",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.testing",
        "sympy",
        "sklearn.metrics",
        "torchrec",
        "transformers.models.bert.modeling_bert",
        "hypothesis",
        "pytest",
        "tests.support.preloaded",
    ]
)


def _run(command, cwd, environment, outputs):
    os.chdir(cwd or ".")
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def _places(ranks):
    if ranks is None:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]


def script(*command, ranks=None, cwd=None, ok=True, timeout=300):
    """Runs a Python file, alone or as the ranks of a job. No launcher ends them, and all must end
    with the same status."""
    command = list(map(str, command))
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as errors:
        outputs, processes = (out.name, errors.name), []
        try:
            for place in _places(ranks):
                environment = {**os.environ, **{key: str(value) for key, value in place.items()}}
                processes.append(
                    CONTEXT.Process(target=_run, args=(command, cwd, environment, outputs))
                )
                processes[-1].start()
            for process in processes:
                process.join(timeout)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        done = subprocess.CompletedProcess(
            command, codes[0], *(Path(p).read_text() for p in outputs)
        )
    told = f"{command} ended with {codes}\n{done.stdout}\n{done.stderr}"
    assert set(codes) == {done.returncode} != {None} and (done.returncode == 0) == ok, told
    return done
