"""The normaliser of a softmax over a sharded table's rows, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.sharding.weights import logsumexp
from tests.support.scenario import KINDS


def softmax(rank, size, sharding):
    """Each rank weighs its sums differently, and one has no inputs."""
    torch.manual_seed(0)
    weight = torch.randn(23, 6).requires_grad_()
    inputs = (10 * torch.randn(11, 6)).requires_grad_()
    factors = torch.randn(11)
    own = [slice(7), slice(0), slice(7, 11)][rank]
    table = nn.Embedding.from_pretrained(weight.detach().clone(), freeze=False)
    sw.shard(table, optimizer=sw.TableOptimizer("sgd", lr=size), sharding=sharding)
    expected = F.linear(inputs, weight).logsumexp(1)
    grad_inputs, grad_weight = torch.autograd.grad(expected @ factors, [inputs, weight])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logsumexp, "_CPU_BLOCK", (4, 5))
        sums = logsumexp.logsumexp_of_logits(inputs[own], table.weight)
        (sums @ factors[own]).backward()
    sw.get_fused_optimizers(table).step()
    torch.testing.assert_close(sums, expected[own])
    torch.testing.assert_close(inputs.grad[own], grad_inputs[own])
    moved = weight - sw.full_state_dict(table)["weight"]
    torch.testing.assert_close(moved, grad_weight, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("sharding", KINDS)
def test_sums_and_gradients_equal_plain_pytorch(pool, sharding):
    pool.run(3, softmax, sharding)
