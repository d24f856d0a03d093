"""The wrappers of the dense kernels, of the file of rows, and of the initial values."""

import contextlib
import copy

import numpy as np
import pytest
import torch

from shardwright.errors import ShardwrightError
from shardwright.sharding.extension import OperandError
from shardwright.sharding.storage.disk import RowFile
from shardwright.sharding.tables.init import Distribution, draw_rows
from shardwright.trainer.models.cpu_kernels import dense
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.models.mlp import Mlp
from tests.fuzz.tensors import EDGES, misfit, relaid

# Around the widths of vectors, tiles and bands in the C files.
SIZES = (1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 97, 127, 129, 385, 513)


@contextlib.contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-1, 2, shape).float()


def _output_and_gradients(module, inputs, gradient):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = module(*leaves)
    return output, *torch.autograd.grad(output, [*leaves, *module.parameters()], gradient)


def mlp(rng, folder):
    """Sound operands give torch's result in any layout, and a misfit never reaches C."""
    samples = rng.choice(SIZES)
    widths = rng.choices(SIZES, k=rng.randint(2, 4))
    ours, plain = Mlp(widths), Mlp(widths, use_extension=False)
    plain.load_state_dict({name: _whole_numbers(*p.shape) for name, p in plain.named_parameters()})
    ours.load_state_dict(plain.state_dict())
    inputs, gradient = _whole_numbers(samples, widths[0]), _whole_numbers(samples, widths[-1])
    expected = _output_and_gradients(plain, [inputs], gradient)
    odd = copy.deepcopy(ours)
    parameter = rng.choice(list(odd.parameters()))
    parameter.data = relaid(rng, parameter.data)
    with _threads(rng.choice((1, 1, 3))):
        for module in (ours, odd):
            actual = _output_and_gradients(module, [relaid(rng, inputs)], relaid(rng, gradient))
            torch.testing.assert_close(actual, expected)
        for kernel in (dense.FP32, dense.EMULATED_BF16, dense.BF16):
            if dense.extension.load(kernel.module):
                _mlp_misfits(rng, kernel, inputs, [p.data for p in ours.parameters()], gradient)


def _mlp_misfits(rng, kernel, inputs, parameters, gradient):
    def backward(operands):
        inputs, hidden, output, grad_output, grad_inputs, *parameters = operands
        saved = {"hidden": hidden, "output": output}
        gradients = {"grad_output": grad_output, "grad_inputs": grad_inputs}
        dense.mlp_backward(inputs, parameters, kernel, **saved, **gradients)

    output, hidden = dense.mlp(inputs, parameters, kernel)
    operands = [inputs, hidden, output, gradient, torch.empty_like(inputs), *parameters]
    backward(operands)
    _try_misfits(rng, backward, operands)
    _try_misfits(rng, lambda t: dense.mlp(t[0], t[1:], kernel), [inputs, *parameters])


def _try_misfits(rng, call, operands):
    """Some changes leave a sound call. AddressSanitizer shows whether the others are let in."""
    for position, tensor in enumerate(operands):
        changed = list(operands)
        changed[position] = misfit(rng, tensor)
        with contextlib.suppress(OperandError):
            call(changed)
            assert changed[position].dtype == tensor.dtype and changed[position].is_cpu


def interaction(rng, folder):
    samples, features, dim = rng.choice((1, 2, 9)), rng.randrange(40), rng.choice(SIZES[:-2])
    inputs = [_whole_numbers(samples, dim), _whole_numbers(samples, features * dim)]
    gradient = _whole_numbers(samples, dim + features * (features + 1) // 2)
    expected = _output_and_gradients(DotInteraction(use_extension=False), inputs, gradient)
    with _threads(rng.choice((1, 1, 3))):
        relaid_inputs = [relaid(rng, tensor) for tensor in inputs]
        actual = _output_and_gradients(DotInteraction(), relaid_inputs, relaid(rng, gradient))
    torch.testing.assert_close(actual, expected)
    if dense.serves(inputs[0]):
        _try_misfits(rng, lambda operands: dense.interact(*operands), inputs)
        _try_misfits(rng, lambda operands: dense.interact_backward(*operands), [*inputs, gradient])


def row_file(rng, folder):
    """The file holds what an array would, and a bad row or record changes nothing."""
    height, width = rng.choice((1, 2, 300)), rng.choice((1, 7, 4096, 33_000))
    file, expected = RowFile(folder, "t", height, width), np.zeros((height, width), np.uint8)
    for _ in range(4):
        rows = np.array(rng.sample(range(height), rng.randint(0, min(height, 20))), np.int64)
        if rng.random() < 0.5:  # neighbours move in one call
            rows = np.arange(rng.randrange(height), height)[:20]
        records = torch.randint(256, (len(rows), width), dtype=torch.uint8)
        file.write(rows, relaid(rng, records).numpy())
        expected[rows] = records.numpy()

        record = np.ones((1, width), np.uint8)
        outside = np.array([rng.choice((height, *EDGES))])
        for bad_rows, bad_records in (
            (outside, record),
            (np.array([0, 0]), record),
            (np.array([[0]]), record),
            (np.array([0]), record[:, 1:]),
            (np.array([0]), record.astype(np.int64)),
        ):
            with pytest.raises(ShardwrightError, match="table 't'"):
                file.write(bad_rows, bad_records)
        with pytest.raises(ShardwrightError, match="out of range"):
            file.read(outside, record)
        rows = np.array([*rows, *rng.choices(range(height), k=5)])[::-1]
        found = np.empty((len(rows), width), np.uint8)
        file.read(rows, found)
        np.testing.assert_array_equal(found, expected[rows])


def initial_values(rng, folder):
    """Rows are the same whichever range they are drawn in, at odd counts too."""
    dim, seed = rng.choice((*SIZES, 2**16 + 1)), rng.getrandbits(64)
    start = rng.choice((0, 1, 2**16 // dim, 2**40))
    middle = start + rng.randint(1, 5)
    stop = middle + rng.randint(1, 5)

    def draw(rows):
        blocks = draw_rows(Distribution("uniform", -1, 2), seed, rows, dim)
        return torch.cat([block for _, block in blocks])

    whole = draw((start, stop))
    assert whole.shape == (stop - start, dim) and whole.abs().max() <= 1
    assert torch.equal(whole, torch.cat([draw((start, middle)), draw((middle, stop))]))
