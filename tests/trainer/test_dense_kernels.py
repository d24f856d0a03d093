"""The C kernels equal plain torch ops."""

import copy
import platform
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwright.sharding import torch_private
from shardwright.trainer.models.cpu_kernels import dense as cpu_kernels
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


def select_bf16_route(kernel, monkeypatch):
    if kernel == cpu_kernels.BF16:
        flags = set(Path("/proc/cpuinfo").read_text().split())
        if "amx_bf16" in flags or not {"avx512_bf16", "avx512_vbmi2"} <= flags:
            pytest.skip("this CPU leaves bf16 to torch, or has no instructions for it")
    monkeypatch.setattr(
        torch_private, "cpu_has_fast_matmul", lambda dtype: kernel == cpu_kernels.BF16
    )


@pytest.fixture(
    params=[cpu_kernels.EMULATED_BF16, cpu_kernels.BF16], ids=["emulated", "instructions"]
)
def bf16_kernel(request, monkeypatch):
    select_bf16_route(request.param, monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        assert cpu_kernels.mlp_kernel_for(torch.ones(1)) == request.param


@pytest.mark.parametrize("narrow", [False, True])
def test_nan_survives_the_relu(narrow):
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        result = Mlp([2, 9, 3])(torch.tensor([[float("nan"), 0.0], [1.0, 0.0]]))
    assert result[0].isnan().all() and result[1].isfinite().all()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sizes, st.lists(sizes, min_size=2, max_size=4), st.sampled_from([-999, 0, 999]))
def test_bf16_layers_bit_for_bit(bf16_kernel, samples, widths, shift):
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


def test_rounded_layers_are_those_of_autocast(bf16_kernel):
    results = []
    for use_extension in (True, False):
        torch.manual_seed(0)
        module, leaf = (
            Mlp([13, 40, 24, 5], use_extension=use_extension),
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
    for use_extension in (True, False):
        torch.manual_seed(1)
        module, leaves = build(use_extension), [x.clone().requires_grad_() for x in inputs]
        output = module(*leaves)
        assert (
            isinstance(output.grad_fn, torch.autograd.function.BackwardCFunction) == use_extension
        )
        output.backward(torch.randn(output.shape))
        results.append([output, *(x.grad for x in (*leaves, *module.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@given(st.integers(1, 5), st.integers(1, 40), st.sampled_from([1, 3, 8, 16, 17, 40, 128]))
def test_the_interaction_has_torchs_output_and_gradients(samples, features, dim):
    torch.manual_seed(0)
    inputs = torch.randn(samples, dim), torch.randn(samples, features * dim)
    assert_same_gradients(
        lambda use_extension: DotInteraction(use_extension=use_extension), *inputs
    )


def test_the_mlp_has_torchs_output_and_gradients():
    torch.manual_seed(0)
    assert_same_gradients(lambda c: Mlp([13, 100, 64, 5], use_extension=c), torch.randn(150, 13))


@pytest.fixture(
    params=[cpu_kernels.FP32, cpu_kernels.EMULATED_BF16, cpu_kernels.BF16],
    ids=["fp32", "emulated", "instructions"],
)
def kernel(request, monkeypatch):
    """Runs the test under the autocast that selects this route."""
    if request.param.rounded:
        select_bf16_route(request.param, monkeypatch)
    with torch.autocast("cpu", torch.bfloat16, enabled=request.param.rounded, cache_enabled=False):
        assert cpu_kernels.mlp_kernel_for(torch.ones(1)) == request.param
        yield request.param


# Cut or rounded to bf16 as plain integers, all but the first would become an infinity or a zero.
NAN_BITS = {
    "usual": 0x7FC00000,
    "lowest bit": 0x7F800001,
    "negative, low bits": 0xFF807FFF,
    "all bits": 0x7FFFFFFF,
    "negative, all bits": 0xFFFFFFFF,
}


def set_bits(tensor, index, bits):
    """Writes an integer, since a Python float would not keep a NaN's payload."""
    tensor.detach().view(-1).numpy().view("uint32")[index] = bits


def output_and_gradients(module, inputs, gradient):
    leaves = {f"input {i}": x.clone().requires_grad_() for i, x in enumerate(inputs)}
    output = module(*leaves.values()).float()
    leaves |= dict(module.named_parameters())
    gradients = torch.autograd.grad(output, list(leaves.values()), gradient)
    return {"output": output, **dict(zip(leaves, gradients, strict=True))}


def assert_same_nans(actual, expected, cause):
    for name, values in expected.items():
        assert torch.equal(actual[name].isnan(), values.isnan()), f"{name}, after {cause}"


def mlp_pair(widths):
    """An MLP on the C kernels and a plain one that share their parameters."""
    torch.manual_seed(0)
    ours, plain = Mlp(widths), Mlp(widths, use_extension=False)
    for our_layer, plain_layer in zip(ours, plain, strict=True):
        plain_layer.weight, plain_layer.bias = our_layer.weight, our_layer.bias
    return ours, plain


@pytest.mark.parametrize("payload", NAN_BITS)
@pytest.mark.parametrize(("samples", "widths"), [(3, [2, 5, 4, 3]), (131, [13, 131, 67, 9])])
def test_layers_give_nan_where_torch_does(kernel, samples, widths, payload):
    """Each layer's first unit is always 0, and its last never is."""
    ours, plain = mlp_pair(widths)
    for layer in ours:
        layer.weight.data *= 0.1
        layer.bias.data = torch.randn(layer.out_features).sign() * 4
        layer.bias.data[0], layer.bias.data[-1] = -9, 9
    inputs, gradient = torch.randn(samples, widths[0]), torch.randn(samples, widths[-1])
    inputs[:, 0], gradient[0, 1:] = 0, 0
    ways_in = {"input": inputs, "gradient": gradient, **dict(ours.named_parameters())}
    for name, tensor in ways_in.items():
        before = tensor.detach().clone()
        for index in (0, tensor.shape[-1] - 1, -tensor.shape[-1], -1):  # the corners
            set_bits(tensor, index, NAN_BITS[payload])
            actual, expected = (output_and_gradients(m, [inputs], gradient) for m in (ours, plain))
            assert_same_nans(actual, expected, f"a NaN in {name} at {index}")
            tensor.detach().copy_(before)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_meets_only_zeros(kernel, value):
    """Its column is NaN. The other columns, computed without skipping, are as they were."""
    ours, _ = mlp_pair([3, 601, 131])
    for parameter in ours.parameters():  # sums of whole numbers are exact in any order
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    ours[0].bias.data[-1] = -9
    inputs = torch.randint(-1, 2, (131, 3)).float()
    expected = ours(inputs).detach()
    expected[:, -1] = float("nan")
    ours[1].weight.data[-1, -1] = value
    torch.testing.assert_close(ours(inputs), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("payload", NAN_BITS)
@pytest.mark.parametrize(("features", "dim"), [(1, 3), (4, 16), (18, 17)])
def test_interaction_gives_nan_where_torch_does(features, dim, payload):
    torch.manual_seed(0)
    ours, plain = DotInteraction(), DotInteraction(use_extension=False)
    inputs = torch.randn(5, dim).relu(), torch.randn(5, features * dim).relu()
    gradient = torch.randn(ours(*inputs).shape).relu()
    for name, tensor in {"dense": inputs[0], "pooled": inputs[1], "gradient": gradient}.items():
        before = tensor.clone()
        for index in (0, tensor.shape[-1] - 1, -tensor.shape[-1], -1):  # the corners
            set_bits(tensor, index, NAN_BITS[payload])
            actual, expected = (output_and_gradients(m, inputs, gradient) for m in (ours, plain))
            assert any(values.isnan().any() for values in expected.values())
            assert_same_nans(actual, expected, f"a NaN in {name} at {index}")
            tensor.copy_(before)


@pytest.mark.parametrize("leading", [(), (1, 1), (4, 6), (6, 6), (2, 3, 5), (3, 0)], ids=str)
def test_leading_dimensions_are_those_of_sequential(kernel, leading):
    ours, _ = mlp_pair([6, 9, 4])
    for parameter in ours.parameters():  # small whole numbers are exact in bf16 too
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    sequential = torch.nn.Sequential(ours[0], torch.nn.ReLU(), ours[1], torch.nn.ReLU())
    inputs = torch.randint(-1, 2, (6, *leading)).float().movedim(0, -1)  # not contiguous
    gradient = torch.randint(-1, 2, (*leading, 4)).float()
    actual, expected = (output_and_gradients(m, [inputs], gradient) for m in (ours, sequential))
    torch.testing.assert_close(list(actual.values()), list(expected.values()), atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(), (5,), (12,), (4, 5), (4, 12), (4, 6, 1), (4, 6, 3)], ids=str)
def test_a_wrong_last_dimension_raises(kernel, shape):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|at least 1D"):
        Mlp([6, 9, 4])(torch.ones(shape))
