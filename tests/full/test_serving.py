"""An export under pandas and ONNX Runtime, and the templates under Kubeflow's own schema."""

import re

import pandas as pd
import pytest
import yaml
from kubeflow_trainer_api import models

from shardwright.conf.compose import load_config
from shardwright.trainer.tasks.click.standalone.model import Model
from tests.support.commands import ROOT
from tests.support.days import day_rows, exported, settings, succeed, write_days


@pytest.fixture(scope="module", params=["dlrm", "dcnv2"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    given = settings(write_days(folder / "rows.csv", 0), "data.numeric=x")
    succeed("train", [f"model={request.param}", *given, f"run_dir={folder}/run"])
    exported(folder / "run", folder / "model", "export.precision=int8")
    return folder


def test_a_data_frame_scores_as_its_rows(folder):
    model = Model(folder / "model")
    rows = [*day_rows(0), {"y": 0, "user": None, "tags": None, "x": None}]
    frame = pd.DataFrame(rows)
    assert frame["user"].dtype == float
    for each in (frame, frame.convert_dtypes(), frame.astype({"user": "category"})):
        assert model(each) == model(rows)


def test_the_manuals_route_to_onnx_runtime(folder, monkeypatch):
    page = (ROOT / "docs/serving.md").read_text()
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "onnx" in c)
    monkeypatch.chdir(folder)
    model = Model("model")
    for rows in (day_rows(0), day_rows(1)[:1]):
        names = {"model": model, "rows": rows}
        exec(code, names)
        assert names["scores"][:, 0].tolist() == pytest.approx(model(rows), abs=1e-6)


def test_the_trainjob_fits_kubeflows_schema():
    """The models drop a field that the schema lacks, so each document must come back unchanged."""
    runtime, job = yaml.safe_load_all((ROOT / "launch/templates/trainjob.yaml").read_text())
    for document in (runtime, job):
        kind = getattr(models, f"TrainerV1alpha1{document['kind']}")
        assert kind.from_dict(document).to_dict() == document
    wrong = job | {"spec": job["spec"] | {"nprocPerNode": 4}}
    assert models.TrainerV1alpha1TrainJob.from_dict(wrong).to_dict() != wrong
    assert job["spec"]["runtimeRef"]["name"] == runtime["metadata"]["name"]
    config = load_config(job["spec"]["trainer"]["args"])
    assert config.checkpoint.mirror and config.cluster.device == "cuda"
