"""--config-dir, --config-path and --config-name."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from shardwright import ShardwrightError
from shardwright.conf.compose import given_keys, load_config
from shardwright.conf.stored import to_yaml
from shardwright.launch.arguments import Arguments
from tests.support.commands import ROOT, shardwright, summary


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into conf/ of the working directory, whose name needs quotes in Hydra."""
    folder = tmp_path / "a user's (1), é"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def write(**files):
        for name, text in files.items():
            path = folder / "conf" / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    return write


def config_of(*argv):
    return Arguments("train", "", argv).config_or_show()


MINE = ("--config-dir", "conf", "--config-name", "mine")


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("", []),
        (
            "train: {epochs: 3}\noptim: {dense: {lr: 1e-4}}",
            ["train.epochs=3", "optim.dense.lr=1e-4"],
        ),
        ("defaults: [config, _self_]\nseed: 4", ["seed=4"]),
        (
            "defaults: [config, override model: dcnv2]\nmodel: {cross_rank: 3}",
            ["model=dcnv2", "model.cross_rank=3"],
        ),
        ("defaults: [model: dcnv2]\nmodel: {dim: 3}", ["model=dcnv2", "model.dim=3"]),
        ("defaults: [override /model: dcnv2]", ["model=dcnv2"]),
        (
            "defaults: [config, experiment: criteo_kaggle, _self_]\nmodel: {dim: 3}",
            ["+experiment=criteo_kaggle", "model.dim=3"],
        ),
        ("defaults: [experiment: criteo_kaggle]", ["+experiment=criteo_kaggle"]),
        ("defaults: [base]\nseed: ${train.epochs}", ["train.epochs=7", "seed=7"]),
        (
            "data: {name: table, path: a.csv, label: y, per_column: {a.b c: {min_count: 2}}}",
            ["data=table", "data.path=a.csv", "data.label=y", "+data.per_column.a.b c.min_count=2"],
        ),
    ],
)
def test_a_file_means_what_overrides_do(write, text, overrides, recwarn):
    write(mine=text, base="defaults: [config, _self_]\ntrain: {epochs: 7}")
    assert config_of(*MINE) == load_config(overrides)
    assert not recwarn.list


@pytest.mark.parametrize(
    "flags",
    [
        ["--config-path", "conf"],
        ["-cd", "conf", "-cn", "config"],
        ["--config-name=conf/config.yaml"],
    ],
)
def test_the_command_line_wins_over_a_file_named_like_ours(write, flags):
    write(config="defaults: [config, _self_]\nseed: 4\ntrain: {epochs: 2}")
    expected = load_config(["seed=5", "train.epochs=2", "model=dcnv2"])
    assert config_of("seed=5", *flags, "model=dcnv2") == expected


def test_our_config_and_that_of_a_run_can_be_given_back(write):
    bert = ["model=bert", "data=text", "data.path=a.txt"]
    assert config_of(f"--config-path={ROOT}/conf", *bert) == load_config(bert)
    stored = load_config(["+experiment=movietweetings", "model=dcnv2", "data.path=a.csv"])
    write(mine=to_yaml(stored))
    assert config_of(*MINE) == stored


def test_a_folder_adds_options_to_groups(write):
    write(
        model__wide="defaults: [dcnv2]\ndim: 64",
        experiment__long="# @package _global_\ntrain: {epochs: 9}",
    )
    argv = ["--config-dir=conf", "model=wide", "+experiment=long"]
    assert config_of(*argv) == load_config(["model=dcnv2", "model.dim=64", "train.epochs=9"])
    with pytest.raises(ShardwrightError, match="Did you mean 'wide'"):
        config_of("--config-dir=conf", "model=wid")


def test_the_keys_that_a_user_sets_include_those_at_their_defaults(write):
    write(mine="defaults: [model: dlrm]\ntrain: {epochs: 1}")
    arguments = Arguments("tune", "", [*MINE, "optim.dense={lr:0.002}", "+experiment=bench_kaggle"])
    keys = given_keys(arguments.overrides, arguments.own)
    assert keys >= {"model", "train.epochs", "optim.dense.lr", "train.batch_size"}
    assert not keys & {"model.init_std", "optim.dense.weight_decay", "optim", "optim.dense"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"mien": ""}, "there is no 'mine' in .*Did you mean 'mien'"),
        ({"mine": "seed: 1\ntrain: {epochs: [}"}, r"mine.yaml, line 2: expected"),
        ({"mine": "seed: 1\nseed: 2"}, r"mine.yaml, line 2: found duplicate key seed"),
        ({"mine": "seed: !!python/name:os.getpid"}, r"mine.yaml, line 1: could not determine"),
        ({"mine": "- seed"}, "mine.yaml must hold keys and values"),
        ({"mine": "seed=1"}, "mine.yaml must hold keys and values"),
        ({"mine": "train: {epoch: 2}"}, "mine.yaml: unknown key 'train.epoch'. Did you mean"),
        ({"mine": "train: {epochs: 0}"}, "mine.yaml: train.epochs=0 is not valid"),
        ({"mine": "train: 3"}, "mine.yaml: train=3 is not valid"),
        ({"mine": "train: [3]"}, "mine.yaml.*Cannot merge"),
        ({"mine": "data: table"}, "mine.yaml: data .*defaults list"),
        ({"mine": "seed: ${nothing}"}, "seed: Interpolation key 'nothing' not found"),
        ({"mine": "seed: ${a"}, "mine.yaml: seed: "),
        ({"mine": "defaults: config"}, "mine.yaml: `defaults` must be a list"),
        ({"mine": "defaults: [3]"}, "mine.yaml"),
        ({"mine": "defaults: [bsae]"}, "mine.yaml.*Could not load 'bsae'"),
        ({"mine": "defaults: [mine]"}, "mine.yaml includes itself"),
        ({"mine": "defaults: [model: dcn2]"}, "Did you mean 'dcnv2'"),
        ({"mine": "defaults: [config, model: dcnv2]"}, "write `override /model: NAME`"),
        ({"mine": "defaults: [model: a]", "model__a": "a: b: c"}, r"model/a.yaml, line 1: "),
        ({"mine": "defaults: [model: a]", "model__a": "dim: 3"}, "model must extend one of"),
        ({"mine": "", "model__dlrm": "dim: 3"}, "dlrm.yaml has the name of our own model=dlrm"),
    ],
)
def test_a_mistake_gets_one_line(write, files, message):
    write(**files)
    with pytest.raises(ShardwrightError, match=message) as caught:
        config_of(*MINE)
    assert "\n" not in str(caught.value)


def test_commands_take_the_files(write):
    write(mine="data: {rows: 600, table_rows: [9, 7]}\ntrain: {batch_size: 77}\nrun_dir: run")
    assert "batch_size: 77" in shardwright("train", *MINE, "--cfg", "job", cwd=Path.cwd()).stdout
    plan = json.loads(shardwright("plan", *MINE, "output=json", cwd=Path.cwd()).stdout)
    assert len(plan["tables"]) == 2
    shardwright("train", *MINE, ranks=2, cwd=Path.cwd())
    assert summary("run")["steps"] == 8


@pytest.mark.parametrize("section", ["{_target_: a.Din, hidden: 3}", "{name: dlrm}"])
def test_a_file_cannot_silently_undo_the_choice_of_a_model(write, section):
    write(mine=f"model: {section}")
    with pytest.raises(ShardwrightError, match=r"model=deepfm would have no effect.*mine.yaml"):
        config_of(*MINE, "model=deepfm")


def test_an_own_class_can_be_an_option_beside_ours(write):
    write(mine="defaults: [model: din]", model__din="_target_: a.Din\nhidden: 3")
    assert config_of(*MINE) == load_config(["model._target_=a.Din", "+model.hidden=3"])
    assert config_of(*MINE, "model=deepfm") == load_config(["model=deepfm"])


def test_text_in_a_stored_config_stays_text(write):
    config = load_config(["data=table", "data.path=a.csv", "data.label=y"])
    columns = ("${oc.env:HOME}", r"a\${b", r"c\d")
    stored = replace(config, data=replace(config.data, categorical=columns))
    write(mine=to_yaml(stored))
    assert config_of(*MINE).data.categorical == columns
