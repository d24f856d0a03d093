"""`train.compile`: the dense layers of a training pass go through `torch.compile`."""

from typing import cast

import torch
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator


def check_compiler(comm: Communicator) -> None:
    """Compile one op, so that a host without the tools fails before any table is built.

    Collective. It takes seconds, but most of that is the compiler's start, which is paid once.
    """
    with comm.raising_on_all_ranks():
        try:
            torch.compile(torch.neg)(torch.ones(1, device=comm.device))
        except RuntimeError as error:
            tools = "a C++ compiler" if comm.device.type == "cpu" else "Triton and a C compiler"
            cause = " ".join(str(error).partition("\n\n")[0].split())  # the rest is about logging
            raise ShardwrightError(
                f"train.compile=true needs {tools} on every host, and torch.compile has failed: "
                f"{cause}. Install what is missing, or set train.compile=false."
            ) from None


def compiled(model: nn.Module) -> nn.Module:
    """A wrapper with the same parameters. `model` stays eager, for evaluating and saving."""
    return cast(nn.Module, torch.compile(model))
