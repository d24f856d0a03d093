"""What `shardwright doctor` says of the installed torch and FBGEMM."""

import re

import pytest

from shardwright.launch import doctor
from shardwright.sharding import extension


@pytest.mark.parametrize(
    ("versions", "named"),
    [
        ({"fbgemm-gpu-cpu": "1.9.0"}, "torch 2.13.0 with fbgemm-gpu-cpu 1.9.0: .* another torch"),
        ({"fbgemm-gpu": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, "fbgemm-gpu 1.8.0 .* the CUDA build"),
        ({"fbgemm-gpu-cpu": "1.8.0"}, "does not work: OSError"),
        ({}, "not installed"),
    ],
)
def test_doctor_names_the_pairing_and_the_fix(versions, named):
    findings = doctor.Findings({"torch": "2.13.0", **versions}, gpu=False, failure="OSError")
    problem, _, fix = doctor.diagnose(findings).partition("To mend it:")
    assert re.search(named, problem)
    assert "pip install torch==2.13.0 fbgemm-gpu-cpu==1.8.0" in fix


@pytest.mark.parametrize(
    ("torch_version", "fix"),
    [
        ("2.11.0+cu130", "torch==2.11.0 fbgemm-gpu==1.6.0"),
        ("2.9.1", "torch==2.13.0 fbgemm-gpu==1.8.0"),
    ],
)
def test_doctor_keeps_a_supported_torch(torch_version, fix):
    findings = doctor.Findings({"torch": torch_version, "fbgemm-gpu": "1.8.0"}, gpu=True)
    assert doctor.diagnose(findings).endswith(fix)


def test_a_gpu_host_needs_no_fbgemm():
    findings = doctor.Findings({"torch": "2.11.0"}, gpu=True, failure="ModuleNotFoundError")
    assert doctor.diagnose(findings) is None


def test_doctor_tries_the_real_kernels():
    findings = doctor.examine()
    assert doctor.diagnose(findings) is None
    assert findings.c_kernels == extension.describe(extension.TABLES)


def test_doctor_says_whether_our_c_kernels_were_built():
    assert "install gcc" in extension.describe("shardwright.sharding.kernels._absent")
    assert ("loads" in extension.describe(extension.TABLES)) == bool(
        extension.load(extension.TABLES)
    )


@pytest.mark.slow
def test_doctor_says_why_the_real_kernels_do_not_load(tmp_path, monkeypatch):
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('libcuda.so.1 is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "libcuda.so.1 is missing" in doctor.diagnose(doctor.examine())
