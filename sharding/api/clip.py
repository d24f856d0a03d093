"""Clipping by the norm of all gradients, dense and sharded."""

import sys

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.state_dict import table_parameters
from shardwright.sharding.tables.reduction import gradient_norms, scale_gradients
from shardwright.sharding.weights.dense import dense_parameters
from shardwright.sharding.weights.dtensors import local, whole_norms


@runs_eagerly
@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_` on the unsharded model. Collective.

    >>> loss.backward()
    >>> sw.clip_grad_norm_(model, 1.0)
    >>> optimizer.step()

    Dense gradients must agree between ranks already, as DistributedDataParallel leaves them, or be
    sharded by FSDP2.

    Args:
        model: the sharded model itself, where torch's function takes its parameters.
        max_norm: the most that the norm of all gradients, of tables and dense layers, may be.
        norm_type: the order of the norm, which may be `math.inf`.

    Returns:
        The norm before clipping, as a scalar tensor.
    """
    if not isinstance(model, nn.Module):
        raise ShardwrightError("clip_grad_norm_ takes the model, not its parameters")
    if not (max_norm >= 0 and norm_type > 0):
        raise ShardwrightError(f"cannot clip to max_norm={max_norm} with norm_type={norm_type}")
    if "torchrec" in sys.modules:
        from shardwright.sharding.integrations.torchrec.optimizer import fused_modules

        torchrec_paths = list(fused_modules(model))
        if torchrec_paths:
            raise ShardwrightError(
                f"'{torchrec_paths[0]}' was sharded by TorchRec, which updates its tables during "
                "backward, so their gradients cannot be clipped. Shard it with shardwright.shard."
            )
    tables = [p.table for p in table_parameters(model).values() if p.table.has_gradient]
    dense_grads = [p.grad for p in dense_parameters(model) if p.grad is not None]
    norms = []
    if tables:
        norms.append(gradient_norms(tables, norm_type))
    if dense_grads:
        all_low_precision = all(grad.dtype.itemsize < 4 for grad in dense_grads)
        norm_dtype = torch.float32 if all_low_precision else None
        norms.append(whole_norms(dense_grads, norm_type, norm_dtype).double())
    if not norms:
        return torch.tensor(0.0)
    total_norm: Tensor = torch.linalg.vector_norm(torch.cat(norms), norm_type).float()
    factor = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
    if not factor.is_cpu or factor != 1:  # on a device, to ask would cost more than to multiply
        scale_gradients(tables, factor)
        if dense_grads:
            torch_private.foreach("mul_")([local(grad) for grad in dense_grads], factor)
    return total_norm
