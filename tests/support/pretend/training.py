"""The trainer on the pretend device, in a worker of `device_pool`."""

from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.run import Run
from shardwright.trainer.runtime import devices
from tests.support.pretend.memory import NAME


def config_and_ranks(overrides):
    """As a command has them. The device is the pretend one, unless `overrides` name another."""
    config = load_config([f"cluster.device={NAME}", *overrides])
    return config, Communicator(devices.choose_device(config.cluster))


def trainer_of(overrides):
    trainer, _ = build_trainer(*config_and_ranks(overrides))
    return trainer


def run(rank, size, overrides):
    """For `Pool.run`: a whole run, with its folder and checkpoints."""
    assert Run(*config_and_ranks(overrides)).train() == 0
