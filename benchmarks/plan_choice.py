"""On 2 ranks, the measured step of the chosen plan beside that of each forced sharding.

The chosen plan runs twice, which shows the error of simply repeating it.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.speed.works import PRESETS

FORCED = ("table_wise", "row_wise", "column_wise", "replicated")
SHARDINGS = {"auto": "auto", **{kind: kind for kind in FORCED}, "auto again": "auto"}


def print_header(title: str) -> None:
    titles = (f"{name}, ms" for name in SHARDINGS)
    harness.print_row(title, *titles, "auto over the best forced", "repeat", header=True)


def print_choice(title: str, seconds: Mapping[str, float]) -> None:
    """`seconds` has the step of each of `SHARDINGS`."""
    loss = seconds["auto"] / min(seconds[kind] for kind in FORCED) - 1
    repeat = seconds["auto again"] / seconds["auto"] - 1
    cells = (f"{seconds[name] * 1e3:.1f}" for name in SHARDINGS)
    harness.print_row(title, *cells, f"{loss:+.1%}", f"{repeat:+.1%}")


def measure(preset: str, hardware: str) -> dict[str, float]:
    cli = [sys.executable, "-m", "shardwright.launch.cli", "calibrate", "cluster.world_size=2"]
    subprocess.run([*cli, hardware], check=True, stdout=subprocess.DEVNULL)
    steps, log_every = PRESETS[preset]
    keys = [f"+experiment={preset}", hardware, "data.eval_fraction=0"]
    keys += [f"train.max_steps={steps}", f"train.log_every={log_every}"]
    contenders = {
        name: Contender(harness.TRAINER, [*keys, f"planner.sharding={kind}"], ranks=2)
        for name, kind in SHARDINGS.items()
    }
    runs = harness.alternate(contenders, rounds=1, lines=3)
    return {name: harness.median_step(each) for name, each in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=list(PRESETS), choices=list(PRESETS))
    arguments = parser.parse_args()
    harness.print_host()
    print_header("preset")
    with tempfile.TemporaryDirectory() as folder:
        for preset in arguments.presets:
            print_choice(f"`{preset}`", measure(preset, f"cluster.hardware={folder}/hardware.json"))


if __name__ == "__main__":
    main()
