"""The compiled kernels equal plain torch ops."""

import platform
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.trainer.models import native
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.models.mlp import Mlp

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and platform.system() == "Linux")
    or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="the kernels need gcc, Linux and AVX2",
)

sizes = st.sampled_from([1, 2, 7, 8, 13, 63, 64, 65, 130, 513, 1100])


@pytest.fixture(params=[1, 3], autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@settings(max_examples=60)
@given(sizes, sizes, sizes, st.booleans(), st.booleans(), st.sampled_from([-9.0, 0.0, 9.0]))
def test_product(rows, depth, columns, flip_a, flip_b, threshold):
    torch.manual_seed(0)
    a = torch.randn(depth, rows).t() if flip_a else torch.randn(rows, depth)
    b = torch.randn(columns, depth).t() if flip_b else torch.randn(depth, columns)
    a[a < threshold] = 0
    bias, gate = torch.randn(columns), torch.randn(rows, columns).relu()
    exact = (a.double() @ b.double()).float()
    close = {"atol": 1e-6 * depth, "rtol": 1e-5}
    torch.testing.assert_close(native.product(a, b), exact, **close)
    torch.testing.assert_close(native.product(a, b, bias=bias), (exact + bias).relu(), **close)
    torch.testing.assert_close(native.product(a, b, gate=gate), exact * (gate > 0), **close)


def test_nan_survives_the_relu():
    a = torch.tensor([[float("nan"), 0.0], [1.0, 0.0]])
    result = native.product(a, torch.ones(2, 9), bias=torch.zeros(9))
    assert result[0].isnan().all() and (result[1] == 1).all()


def assert_same_gradients(build, *inputs):
    results = []
    for compiled in (True, False):
        torch.manual_seed(1)
        module, leaves = build(compiled), [x.clone().requires_grad_() for x in inputs]
        output = module(*leaves)
        assert isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction) == compiled
        output.backward(torch.randn(output.shape))
        results.append([output, *(x.grad for x in (*leaves, *module.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@given(st.integers(1, 5), st.integers(1, 40), st.sampled_from([1, 3, 8, 16, 17, 40, 128]))
def test_interaction(samples, features, dim):
    torch.manual_seed(0)
    inputs = torch.randn(samples, dim), torch.randn(samples, features * dim)
    assert_same_gradients(lambda compiled: DotInteraction(compiled=compiled), *inputs)


def test_mlp():
    torch.manual_seed(0)
    assert_same_gradients(lambda c: Mlp([13, 100, 64, 5], compiled=c), torch.randn(150, 13))
