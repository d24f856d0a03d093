"""Imported by the fork server alone: work that each process of the tests would repeat."""

import gc

from shardwright.conf.compose import load_config
from shardwright.sharding.comm import peers

load_config()  # Hydra finds its plugins and builds its parser at first use

# Tests run more ranks than there are cores, so a rank that spins keeps its peer from running.
# The ranks that torchrun starts still spin.
peers._SPIN_SECONDS = 0

gc.freeze()  # a fork's full collection would walk, and so copy, all of the server's objects
