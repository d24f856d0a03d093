"""Shards the dense layers over the ranks with FSDP2, for `train.fsdp`."""

import warnings
from collections.abc import Iterable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.state_dict import table_parameters


def shard_dense(
    model: nn.Module, blocks: Iterable[nn.Module], comm: Communicator, mesh: DeviceMesh | None
) -> None:
    """Replace the dense parameters of `model` by DTensors. Its tables are sharded already.

    Each of `blocks` is gathered only while its forward or its backward pass runs. All other dense
    parameters are gathered for the whole pass. Every pass ends with sharded, averaged gradients.
    With the tables' `mesh`, the dense layers are sharded within each replica too.
    """
    if mesh is None:
        assert comm.group is not None
        mesh = DeviceMesh.from_group(comm.group, comm.device.type)
    tables: set[nn.Parameter] = set(table_parameters(model).values())
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, ignored_params=tables)
    # A view is a danger only if it is then changed in place, which no task does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
