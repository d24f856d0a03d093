"""The templates for Slurm and Kubeflow."""

import os

import pytest
import yaml

from shardwright.conf.compose import load_config
from tests.support.commands import BIN, ROOT, call, summary


@pytest.mark.slow
def test_the_slurm_template_trains_under_stand_ins_for_slurm(tmp_path):
    for name, script in (("scontrol", "echo 127.0.0.1"), ("srun", 'shift 2; exec "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n1", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
    ours = {
        "RANKS_PER_HOST": "1",
        "DEVICE": "cpu",
        "RENDEZVOUS_PORT": "0",
        "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}",
    }
    overrides = ["train.max_steps=2", "data.max_table_rows=1000", "data.eval_fraction=0.001"]
    overrides += [f"run_dir={tmp_path}/my run"]
    call("bash", ROOT / "launch/templates/train.slurm", *overrides, env=os.environ | slurm | ours)
    assert summary(tmp_path / "my run")["steps"] == 2


def test_the_kubeflow_templates_arguments_compose():
    job = yaml.safe_load((ROOT / "launch/templates/pytorchjob.yaml").read_text())
    (container,) = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    config = load_config(container["args"])
    assert config.watch.port == container["ports"][0]["containerPort"]
    assert config.run_dir.startswith(container["volumeMounts"][0]["mountPath"])
