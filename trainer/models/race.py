"""Times our dense kernels beside torch's, once for each kind of CPU, and records the winner."""

import contextlib
import math
import time
from collections.abc import Callable

import torch
from filelock import FileLock

from shardwright.sharding import extension
from shardwright.trainer.models.cpu_kernels import dense
from shardwright.trainer.models.cpu_kernels.winner import Contender, record_path, winner
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.models.mlp import Mlp
from shardwright.trainer.runtime.precision import DTYPES, computing_in

# The top of a DLRM for Criteo.
_SAMPLES = 256
_FEATURES = 26
_DIM = 16
_WIDTHS = (_DIM + _FEATURES * (_FEATURES + 1) // 2, 512, 256)

_ROUNDS = 8
_HOPELESS = 2  # a contender that is this many times slower than the best is not timed again


def choose_dense_kernels(precision: str) -> bool:
    """Use the fastest kernels from now on, for `train.precision`. Returns whether they are ours.

    The first process on a kind of CPU runs the race, while the host's others wait. If it cannot
    leave a record, ours are used.
    """
    if winner(precision) is None and extension.load(dense.AVX2):
        path = record_path(precision)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if winner(precision) is None:
                    seconds = race(precision)
                    path.write_text(min(seconds, key=seconds.__getitem__))
    chosen = winner(precision)
    dense.use_build(wide=chosen != "avx2")
    return chosen != "torch"


def race(precision: str) -> dict[Contender, float]:
    """The seconds of the best pass, forward and backward, of each contender that can run here."""
    contenders: list[Contender] = ["torch"]
    if extension.load(dense.AVX2):
        contenders.append("avx2")
    if extension.load(dense.AVX512):
        contenders.append("avx512")
    seconds = dict.fromkeys(contenders, math.inf)
    with torch.random.fork_rng(devices=[]):
        one_pass = _pass_in(precision)
    for number in range(_ROUNDS):
        for contender in contenders:
            if number < 2 or seconds[contender] < _HOPELESS * min(seconds.values()):
                dense.use_build(wide=contender == "avx512")
                started = time.thread_time()  # other processes' turns on this core do not count
                one_pass(contender != "torch")
                seconds[contender] = min(seconds[contender], time.thread_time() - started)
    return seconds


def _pass_in(precision: str) -> Callable[[bool], None]:
    """A function that runs the layers on one thread, with our kernels or without."""
    interaction = DotInteraction()
    mlp = Mlp(_WIDTHS)
    bottom = torch.randn(_SAMPLES, _DIM, requires_grad=True)
    pooled = torch.randn(_SAMPLES, _FEATURES * _DIM, requires_grad=True)

    def one_pass(use_extension: bool) -> None:
        interaction.use_extension = mlp.use_extension = use_extension
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        with computing_in(DTYPES[precision], bottom.device):
            loss = mlp(interaction(bottom, pooled)).float().sum()
        torch.autograd.grad(loss, [bottom, pooled, *mlp.parameters()])
        torch.set_num_threads(threads)

    return one_pass
