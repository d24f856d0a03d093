"""Measure lookup, matmul and link speeds into the file cluster.hardware (default hardware.json)."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.launch.on_ranks import run_on_ranks
from shardwright.launch.restart import restart_with_compact_heap
from shardwright.planner.specs.hardware import presets
from shardwright.trainer.inference.destination import Destination

if TYPE_CHECKING:
    from shardwright.sharding.comm.communicator import Communicator


def main(argv: Sequence[str]) -> int:
    return run_on_ranks("calibrate", __doc__, argv, "shardwright.launch.calibrate:write_file")


def write_file(config: Config, comm: "Communicator") -> int:
    from shardwright.trainer.calibration import calibrate

    path = Path(config.cluster.hardware or "hardware.json").expanduser()
    if str(path) in presets():
        raise ShardwrightError(
            f"cluster.hardware must name the file to write, not the preset {path}"
        )
    with comm.raising_on_all_ranks():
        output = Destination(path, key="cluster.hardware") if comm.rank == 0 else None
    measured = calibrate(comm, config.kernel).to_json()
    if output:
        output.say(measured.rstrip())
        with output.file() as file:
            file.write(measured)
        output.say(f"Plan and train with cluster.hardware={path}")
    return 0


if __name__ == "__main__":
    restart_with_compact_heap()
    sys.exit(main(sys.argv[1:]))
