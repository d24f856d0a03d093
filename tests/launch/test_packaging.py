"""What a user installs."""

import os
import shutil
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.commands import ROOT, call, summary

PACKAGES = ("shardwright", "conf", "launch", "planner", "sharding", "trainer")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """The working tree as a git repository of its own, free of build products."""
    copy = tmp_path_factory.mktemp("tree")
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--outdir", folder, tree)  # by way of the sdist
    return next(folder.glob("*.whl"))


def test_the_list_for_a_host_with_its_own_torch_has_all_other_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    others = [line for line in project["dependencies"] if not line.startswith(("torch", "fbgemm"))]
    lines = (ROOT / "requirements-without-torch.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == others


@pytest.mark.slow
def test_the_wheel_holds_the_tree(tree, wheel):
    tracked = call("git", "ls-files", *PACKAGES, cwd=tree).stdout.split()
    expected = {
        name if name.startswith("shardwright/") else f"shardwright/{name}"
        for name in tracked
        if not (tree / name).is_symlink() and not name.endswith((".c", ".h"))
    }
    names = zipfile.ZipFile(wheel).namelist()
    assert {n for n in names if ".dist-info/" not in n and not n.endswith(".so")} == expected


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git, with no compiler"])
def test_an_install_trains_from_another_folder(source, tree, wheel, tmp_path):
    """To save a download of torch, the new environment borrows our dependencies."""
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    site = next((tmp_path / "env").glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, env = tmp_path / "env/bin/python", dict(os.environ)
    if source != "wheel":
        env["CC"] = "no-such-compiler"
    target = wheel if source == "wheel" else f"git+file://{tree}"
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target, env=env)
    where = call(python, "-c", "import shardwright; print(shardwright.__file__)", cwd=tmp_path)
    assert Path(where.stdout.strip()).is_relative_to(site)
    assert source == "wheel" or not list(site.rglob("*.so"))
    overrides = ["+experiment=bench_small_batch", "data.max_table_rows=1000", "train.max_steps=3"]
    call(tmp_path / "env/bin/shardwright", "train", *overrides, "run_dir=run", cwd=tmp_path)
    assert summary(tmp_path / "run")["steps"] == 3
