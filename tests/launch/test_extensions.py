"""The C extensions are optional in an install, so a compile error would otherwise pass unseen."""

import ctypes
import os
import shlex
import shutil
import sysconfig
import tomllib
from importlib.util import find_spec

import pytest

from tests.support.commands import ROOT

EXTENSIONS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
    "ext-modules"
]


def has_compiler():
    """Whether the compiler that setuptools would call exists."""
    command = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    return shutil.which(shlex.split(command)[0]) is not None


@pytest.mark.parametrize("name", [extension["name"] for extension in EXTENSIONS])
def test_the_extension_is_built_and_opens(name):
    if "CI" not in os.environ and not has_compiler():
        pytest.skip("needs a C compiler")
    spec = find_spec(name)
    assert spec, (
        f"{name} was not built. `pip install -v --no-deps -e .` shows the compiler's error."
    )
    # extension.load calls `usable`. Its answer depends on the CPU, so either will do here.
    assert ctypes.CDLL(spec.origin).usable() in (0, 1)
