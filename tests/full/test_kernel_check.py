"""`doctor` on a GPU, and the choice of `auto` that follows from it, on the pretend device."""

import itertools
import os
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.launch import gpu_check
from shardwright.sharding.api.kernel_comparison import CASES, Case, compare_kernels
from shardwright.sharding.kernels import auto
from shardwright.sharding.kernels.triton.joint import TritonJointGradient
from shardwright.sharding.kernels.triton.kernel import TritonKernel
from tests.support import pretend
from tests.support.commands import ROOT, call

SMALL = Case((4,), ("sgd",))


def card():
    return torch.device(pretend.DEVICE)


def compare(rank, size, name, dtype):
    return compare_kernels(CASES[name], card(), dtype, samples=2, repeats=0)


@pytest.mark.parametrize(("name", "dtype"), [*zip(CASES, itertools.cycle(auto.TRITON_DTYPES))])
def test_our_kernels_pass_the_comparison(device_pool, name, dtype):
    assert device_pool.run(1, compare, name, dtype) == [None]


def with_fault(fault):
    if fault == "lost update":
        return mock.patch.object(TritonJointGradient, "update")
    pool, calls = TritonKernel.pool, itertools.count()
    faults = {
        "wrong sums": {"pool": lambda *args: pool(*args) + 1e-4},
        "no numbers": {"pool": lambda *args: pool(*args) * torch.nan},
        "race": {"pool": lambda *args: pool(*args) * (1 + 2**-22 * (next(calls) % 3))},
        "crash": {"pool": mock.Mock(side_effect=RuntimeError("illegal memory access"))},
    }
    return mock.patch.multiple(TritonKernel, **faults[fault])


def check_after_a_pass(rank, size, cache, fault):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)), with_fault(fault):
        auto.record_outcome(card(), passed=True)
        with pytest.raises(sw.ShardwrightError) as raised:
            gpu_check.check_triton(card(), {"bags": SMALL}, samples=2)
        return str(raised.value), auto.has_passed(card())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong sums", "output 1 of step 1 differs from the portable kernels' by 0.0001"),
        ("no numbers", "by nan"),
        ("lost update", "differs from the portable kernels'"),
        ("race", "differs between two runs on the same input"),
        ("crash", "illegal memory access"),
    ],
)
def test_a_wrong_kernel_fails_and_loses_its_pass(device_pool, tmp_path, fault, message):
    [(error, has_passed)] = device_pool.run(1, check_after_a_pass, tmp_path, fault)
    assert message in error and "Pretend card" in error and not has_passed


def choice_of_auto(rank, size, caches, dtype=torch.float32):
    """Whether two models use Triton, and the warnings."""
    auto._warn_once.cache_clear()
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(caches[rank])),
        mock.patch.object(TritonKernel, "pool", autospec=True) as pool,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        pool.side_effect = lambda kernel, bags: torch.zeros(bags.message_size, device=card())
        for _ in range(2):
            model = nn.Embedding(4, 2, dtype=dtype)
            optimizer = sw.TableOptimizer("sgd", lr=1)
            sw.shard(model, optimizer=optimizer, sharding="row_wise", device=card())
            with torch.no_grad():
                model(torch.arange(4, device=card()))
    return pool.called, [str(each.message) for each in caught if "auto" in str(each.message)]


def run_check(rank, size, cache):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)):
        gpu_check.check_triton(card(), {"bags": SMALL}, samples=1)


def test_auto_takes_triton_once_every_rank_has_a_pass(device_pool, tmp_path):
    checked, unchecked = tmp_path / "checked", tmp_path / "unchecked"
    [(triton, [warning])] = device_pool.run(1, choice_of_auto, [checked])
    assert not triton and "Run `shardwright doctor` once on host0" in warning

    device_pool.run(1, run_check, checked)
    assert device_pool.run(1, choice_of_auto, [checked], torch.float64) == [(False, [])]
    assert device_pool.run(2, choice_of_auto, [checked, checked]) == [(True, [])] * 2
    first, second = device_pool.run(2, choice_of_auto, [checked, unchecked], ranks_per_host=1)
    assert not first[0] and "once on host1," in first[1][0] and second == (False, [])


def passes_after_changes(rank, size, cache, sources):
    program = sources / "routers/triton/nested/program.py"
    program.parent.mkdir(parents=True)
    program.write_text("old")
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)),
        mock.patch.object(auto, "_SOURCES", sources),
    ):
        auto.record_outcome(card(), passed=True)
        for change in (
            mock.patch.object(torch.get_device_module(card()), "get_device_name", str),
            mock.patch.object(torch, "__version__", "2.0"),
            mock.patch.object(auto, "triton_version", lambda: "3.0"),
            mock.patch.dict(os.environ, TRITON_INTERPRET="0"),
        ):
            with change:
                assert not auto.has_passed(card())
        (program.parent / "__pycache__").mkdir()
        (program.parent / "__pycache__/program.pyc").write_text("bytecode")
        (sources / "routers/portable.py").write_text("other code")
        assert auto.has_passed(card())
        program.write_text("new")
        assert not auto.has_passed(card())


def test_a_pass_holds_for_one_card_and_one_state_of_the_software(device_pool, tmp_path):
    device_pool.run(1, passes_after_changes, tmp_path / "cache", tmp_path / "sources")


def test_doctor_describes_the_stack_and_names_what_is_missing(tmp_path):
    (tmp_path / "triton.py").write_text("raise ImportError")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.1")
    (tmp_path / "nvidia-smi").chmod(0o755)
    paths = [tmp_path, ROOT, ROOT / "tests/support/pretend/startup"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "TRITON_INTERPRET": "0",
    }
    done = call(sys.executable, "-m", "shardwright.launch.cli", "doctor", env=environment, ok=False)
    for line in ("GPU: found", "NVIDIA driver 580.1", "pretend:0: Pretend card", "gloo: starts"):
        assert line in done.stdout
    assert done.stderr.startswith("error: Triton is not installed")
