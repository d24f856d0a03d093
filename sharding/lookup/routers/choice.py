"""Which routers serve a route."""

from typing import NamedTuple

import torch

from shardwright.sharding import extension
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.cpu import CpuRouter
from shardwright.sharding.lookup.routers.portable import PortableRouter
from shardwright.sharding.lookup.routers.protocol import Router


class Routers(NamedTuple):
    """Their messages have one format, so each rank may choose for itself at each call."""

    fastest: Router
    portable: PortableRouter


def make_routers(kernel: str, route: Route, dtype: torch.dtype) -> Routers:
    """The routers for the setting `kernel`, and for sums in `dtype`."""
    portable = PortableRouter(route, dtype)
    suits_c = route.comm.device.type == "cpu" and dtype == torch.float32
    if kernel != "portable" and suits_c and extension.load(extension.ROUTING):
        return Routers(CpuRouter(route), portable)
    return Routers(portable, portable)
