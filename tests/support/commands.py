"""Runs the commands as a user would."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support.forks import script

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[2]


def call(*command, cwd=None, env=None, ok=True, timeout=300):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert (done.returncode == 0) == ok, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return without_progress(done)


def without_progress(done):
    """Whether preparing the data takes long enough to report on depends on the machine."""
    done.stderr = re.sub(r"(?m)^Preparing the data: .*%\n", "", done.stderr)
    return done


def shardwright(*arguments, **options):
    return without_progress(script(BIN / "shardwright", *arguments, **options))


def torchrun(ranks, *arguments, target=("-m", "shardwright.launch.train"), **options):
    launch = [BIN / "torchrun", "--standalone", f"--nproc-per-node={ranks}"]
    return call(*launch, *target, *arguments, **options)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def movietweetings(shared):
    return [
        "data=table",
        f"data.path={shared}/data/movietweetings/ratings.csv.gz",
        "data.label=label",
        "data.categorical=[user_id,movie_id]",
        "data.multi_valued=[genres]",
        "data.numeric=[year]",
    ]


def plan_without_torch(*overrides):
    """Runs `plan` in a new interpreter, and fails if that imports torch."""
    program = (
        "import sys; from shardwright.launch import plan; plan.main(sys.argv[1:]);"
        "assert 'torch' not in sys.modules"
    )
    return call(sys.executable, "-c", program, *overrides)
