"""Which router serves a route. Their messages have one format, so ranks need not agree."""

import torch

from shardwright.sharding import extension
from shardwright.sharding.lookup.route import Route
from shardwright.sharding.lookup.routers.cpu import CpuRouter
from shardwright.sharding.lookup.routers.portable import PortableRouter
from shardwright.sharding.lookup.routers.protocol import Router


def make_router(kernel: str, route: Route, dtype: torch.dtype) -> Router:
    """The router for the setting `kernel`, and for sums in `dtype`."""
    portable = PortableRouter(route, dtype)
    if kernel == "portable" or dtype != torch.float32:
        return portable
    if kernel == "triton":
        from shardwright.sharding.lookup.routers.triton.router import TritonRouter

        return TritonRouter(portable)
    if route.comm.device.type == "cpu" and extension.load(extension.ROUTING):
        return CpuRouter(portable)
    return portable
