"""Measure lookup, matmul and link speeds into the file cluster.hardware (default hardware.json)."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.launch.on_ranks import run_on_ranks
from shardwright.planner.specs.hardware import presets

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
    measured = calibrate(comm, config.kernel).to_json()
    if comm.rank == 0:
        print(measured, end="")
        try:
            path.write_text(measured)
        except OSError as error:
            raise ShardwrightError(
                f"cluster.hardware: cannot write {path}: {error.strerror}"
            ) from None
        print(f"Plan and train with cluster.hardware={path}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
