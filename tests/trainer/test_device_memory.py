"""The dry run's account of a device, against runs on the pretend one."""

import gc
import json
from unittest import mock

import torch

from shardwright.trainer.monitoring.peak_memory import describe_peaks
from shardwright.trainer.monitoring.report import report_page
from shardwright.units import format_size
from tests.support.pretend import training


def start_afresh():
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()


def run_with_a_context(rank, size, overrides):
    """On a card of 32 GiB, of which 12,345 bytes are in use outside the allocator."""

    def memory_info(device):
        return 2**35 - torch.accelerator.memory_reserved() - 12345, 2**35

    start_afresh()
    with mock.patch.object(torch.accelerator, "get_memory_info", memory_info):
        training.run(rank, size, overrides)
    return torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()


def test_a_run_compares_each_estimate_with_its_like(device_pool, tmp_path):
    job = ["data.table_rows=[100000,40]", "data.rows=200", "train.batch_size=16"]
    job += ["train.max_steps=2", "checkpoint.keep=0", "kernel=portable", f"run_dir={tmp_path}"]
    ((allocated, reserved),) = device_pool.run(1, run_with_a_context, job)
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
