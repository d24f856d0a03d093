"""The trainer, with all of its batches built beforehand. Run by torchrun."""

import sys

from shardwright.conf.schema import Config
from shardwright.launch.on_ranks import run_on_ranks
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.run import Run


def train(config: Config, ranks: Communicator) -> int:
    run = Run(config, ranks)
    trainer = run._trainer
    held = {step: trainer.batches(step) for step in range(1, config.train.max_steps + 2)}
    trainer.batches = held.__getitem__
    return run.train()


if __name__ == "__main__":
    sys.exit(run_on_ranks("train", __doc__, sys.argv[1:], "benchmarks.from_memory:train"))
