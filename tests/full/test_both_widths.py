"""The kernels' tests, on the width of register that this CPU does not use by itself.

A CPU without AVX-512 runs the logic of those builds, with each of their vectors as two of AVX2.
"""

import subprocess
import sys
import tomllib

import pytest

from shardwright.sharding import extension
from tests.support.commands import ROOT, call

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
WIDE = [e for e in PROJECT["tool"]["setuptools"]["ext-modules"] if e["name"].endswith("_avx512")]
TESTS = "tests/sharding/test_table_kernels.py", "tests/trainer/test_dense_kernels.py"

# The files in the folder sys.argv[1] take the places of the builds for AVX-512.
RUN_TESTS = """
import sys, pathlib, pytest
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
for path in pathlib.Path(sys.argv[1]).iterdir():
    sys.modules[path.stem] = SimpleNamespace(__spec__=ModuleSpec(path.stem, None, origin=str(path)))
from shardwright.sharding import extension
assert extension.load(extension.TABLES)._name.startswith(sys.argv[1])
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.skipif(extension.load(extension.TABLES) is None, reason="needs gcc and AVX2")
def test_the_other_width(tmp_path):
    lanes = 8 if extension.TABLES.endswith("_avx512") else 16
    for each in WIDE:
        flags = [flag for flag in each["extra-compile-args"] if flag != "-DAVX512"]
        build = ["gcc", "-shared", "-fPIC", *each["sources"], *flags, "-O1", f"-DLANES={lanes}"]
        subprocess.run([*build, "-o", tmp_path / f"{each['name']}.so"], cwd=ROOT, check=True)
    call(sys.executable, "-c", RUN_TESTS, tmp_path, *TESTS, cwd=ROOT, timeout=900)
