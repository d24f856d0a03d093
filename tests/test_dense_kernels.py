"""The compiled kernels equal plain torch ops."""

import copy
import platform
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwright.sharding import private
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
@given(sizes, st.lists(sizes, min_size=2, max_size=4), st.sampled_from([-9.0, 0.0, 1.0]))
def test_layers_against_fp64(samples, widths, bias):
    """From no zeros to nothing else. A value within rounding of 0 may fall on either side."""
    torch.manual_seed(0)
    ours = Mlp(widths)
    torch.nn.init.constant_(ours[0].bias, bias)
    exact, inputs = copy.deepcopy(ours).double(), torch.randn(samples, widths[0])
    gradient, values = torch.randn(samples, widths[-1]), inputs.double()
    for layer in exact:
        gradient[(values := layer(values)).abs().min(1).values < 1e-5] = 0
        values = values.relu()
    results = []
    for module, leaf in ((ours, inputs.clone()), (exact, inputs.double())):
        (output := module(leaf.requires_grad_())).backward(gradient.to(leaf.dtype))
        results.append(
            [x.double() for x in (output, leaf.grad, *(p.grad for p in module.parameters()))]
        )
    torch.testing.assert_close(*results, atol=1e-6 * max(samples, *widths), rtol=1e-5)


@pytest.fixture(params=[native.EMULATED_BF16, native.BF16], ids=["emulated", "instructions"])
def bf16_route(request, monkeypatch):
    if request.param == native.BF16:
        flags = set(Path("/proc/cpuinfo").read_text().split())
        if "amx_bf16" in flags or not {"avx512_bf16", "avx512_vbmi2"} <= flags:
            pytest.skip("this CPU leaves bf16 to torch, or has no instructions for it")
    monkeypatch.setattr(private, "cpu_multiplies", lambda dtype: request.param == native.BF16)
    with torch.autocast("cpu", torch.bfloat16):
        assert native.route_for(torch.ones(1)) == request.param


@pytest.mark.parametrize("narrow", [False, True])
def test_nan_survives_the_relu(narrow):
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        result = Mlp([2, 9, 3])(torch.tensor([[float("nan"), 0.0], [1.0, 0.0]]))
    assert result[0].isnan().all() and result[1].isfinite().all()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sizes, st.lists(sizes, min_size=2, max_size=4), st.sampled_from([-999, 0, 999]))
def test_bf16_layers_bit_for_bit(bf16_route, samples, widths, shift):
    """Sums of whole numbers are exact in any order, which leaves only the rounding to bf16."""

    def whole(*shape):
        return torch.randint(-1, 2, shape).float()

    def rounded(values):
        values = values.bfloat16().double()
        values.register_hook(lambda gradient: gradient.bfloat16().double())
        return values

    torch.manual_seed(0)
    module = Mlp(widths)
    module.load_state_dict({name: whole(*p.shape) for name, p in module.named_parameters()})
    module[-1].bias.data += shift
    inputs, gradient = whole(samples, widths[0]).requires_grad_(), whole(samples, widths[-1])
    with torch.autocast("cpu", torch.bfloat16):
        ours = module(inputs)
    exact = inputs
    for layer in module:
        exact = rounded(F.linear(*map(rounded, (exact, layer.weight, layer.bias)))).relu()
    leaves = [inputs, *module.parameters()]
    results = [[x, *torch.autograd.grad(x, leaves, gradient)] for x in (ours, exact.float())]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_rounded_layers_are_those_of_autocast(bf16_route):
    results = []
    for compiled in (True, False):
        torch.manual_seed(0)
        module, leaf = (
            Mlp([13, 40, 24, 5], compiled=compiled),
            torch.randn(30, 13, requires_grad=True),
        )
        with torch.autocast("cpu", torch.bfloat16):
            output = module(leaf).float()
        output.backward(torch.randn(30, 5))
        results.append(
            torch.cat(
                [x.flatten() for x in (output, leaf.grad, *(p.grad for p in module.parameters()))]
            )
        )
    assert (results[0] == results[1]).float().mean() > 0.98  # sums in another order may round apart
    torch.testing.assert_close(*results, atol=1e-3, rtol=2**-6)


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
