"""The dry run's account of a device, against runs on the pretend one."""

import json
from unittest import mock

import pytest
import torch

from shardwright.host import host_memory
from shardwright.planner.specs.hardware import preset
from shardwright.trainer.calibration import with_device_memory
from shardwright.trainer.monitoring.peak_memory import describe_peaks
from shardwright.trainer.monitoring.report import report_page
from shardwright.units import format_size
from tests.support.planning import planned
from tests.support.pretend import training
from tests.support.pretend.allocator import MIB, Allocator
from tests.trainer.on_device import CLICKS, estimate_over_peak, start_afresh

JOBS = {
    "dlrm": (1, CLICKS),
    "two ranks": (2, [*CLICKS, "data.ids_per_sample=8", "model.top=[512,256]"]),
    "dcnv2": (1, ["model=dcnv2", *CLICKS, "optim.tables.name=adam"]),
    "mmoe": (1, ["model=mmoe", *CLICKS, "model.linear=true"]),
    "deepfm": (1, ["model=deepfm", *CLICKS, "+model.dims.cat_0=96"]),
    "accumulation": (1, [*CLICKS, "train.batch_size=2048", "train.accumulation_steps=2"]),
    "host tier": (1, [*CLICKS, "+planner.constraints.cat_0={backing:host,cache_rows:1500}"]),
}


def test_the_pretend_allocator_reserves_segments_and_reuses_blocks():
    books = Allocator()
    books.allocate(1)
    assert (books.allocated, books.reserved) == (512, 2 * MIB)
    first, second = books.allocate(8 * MIB), books.allocate(8 * MIB)
    assert books.reserved == 22 * MIB
    books.free(first)
    books.allocate(11 * MIB)  # 12 MiB are free, in two blocks
    assert books.reserved == 34 * MIB
    books.free(second)
    books.allocate(20 * MIB)
    assert (books.peak, books.reserved) == (31 * MIB + 512, 34 * MIB)


def small_card():
    """It has 32 GiB, of which 12,345 bytes are in use outside the allocator."""

    def memory_info(device):
        return 2**35 - torch.accelerator.memory_reserved() - 12345, 2**35

    return mock.patch.object(torch.accelerator, "get_memory_info", memory_info)


def run_on_a_small_card(rank, size, overrides):
    start_afresh()
    with small_card():
        training.run(rank, size, overrides)
    return torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()


def test_a_run_compares_each_estimate_with_its_like(device_pool, tmp_path):
    job = ["data.table_rows=[100000,40]", "data.rows=200", "train.batch_size=16"]
    job += ["train.max_steps=2", "checkpoint.keep=0", "kernel=portable", f"run_dir={tmp_path}"]
    ((allocated, reserved),) = device_pool.run(1, run_on_a_small_card, job)
    summary = json.loads((tmp_path / "summary.json").read_text())
    (rank,) = json.loads((tmp_path / "plan.json").read_text())["ranks"]
    assert rank["memory_bytes"] == 2**35
    measured = {"allocated": allocated, "reserved": reserved, "outside": 12345}
    assert summary["device_bytes"] == [measured]
    assert summary["peak_device_bytes"] == [reserved + 12345]
    (estimated,) = summary["estimated_device_bytes"]
    assert estimated["outside"] == rank["items"]["context"]
    assert estimated["reserved"] + estimated["outside"] == summary["estimated_peak_bytes"][0]
    assert summary["estimated_host_bytes"] == [rank["host_bytes"]]
    first, *_, last = describe_peaks(summary)
    device, host = report_page(tmp_path).split("<h2>Host memory</h2>")
    assert all(format_size(reserved + 12345) in text for text in (first, device))
    assert all(format_size(summary["peak_rss_bytes"][0]) in text for text in (last, host))


def calibrate_a_small_card(rank, size):
    _, comm = training.config_and_ranks([])
    with small_card():
        return with_device_memory(preset("a100_80gb"), comm)


def test_a_dry_run_takes_both_memories_from_a_calibration(device_pool, tmp_path):
    (hardware,) = device_pool.run(1, calibrate_a_small_card)
    (tmp_path / "card.json").write_text(hardware.to_json())
    (rank,) = planned(f"cluster.hardware={tmp_path}/card.json").ranks
    assert (rank.memory_bytes, rank.items["context"]) == (2**35, 12345)
    assert rank.host_memory_bytes == int(0.9 * host_memory())


@pytest.mark.parametrize("job", JOBS)
def test_the_tensors_of_a_click_model_are_as_estimated(device_pool, job):
    size, overrides = JOBS[job]
    ratios = device_pool.run(size, estimate_over_peak, [*overrides, "kernel=portable"])
    assert ratios == pytest.approx([1] * size, abs=0.05)


def test_the_tensors_of_bert_are_as_estimated(device_pool, corpus):
    """Sequences are short, since the pretend device keeps attention scores, and CUDA does not."""
    job = ["model=bert", "data=text", f"data.path={corpus}", "data.vocabulary_size=75"]
    job += ["data.sequence_length=12", "train.batch_size=128", "kernel=portable"]
    assert device_pool.run(1, estimate_over_peak, job) == pytest.approx([1], abs=0.05)
