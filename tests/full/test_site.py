"""The site that `make docs` has built: its references are whole, and a broken link fails it."""

import dataclasses
import html
import re
import shutil
import typing

import pytest

import shardwright
from shardwright.conf.schema import Config
from tests.support.commands import ROOT, call

pytestmark = pytest.mark.skipif(not shutil.which("mkdocs"), reason="run `make test-full`")

PUBLIC_NAMES = [*shardwright.__all__, *shardwright._FRAMEWORK_OF]
BROKEN_LINKS = {
    "README.md": ["docs/no-page.md", "docs/api.md#no-heading-1", "#no-heading-2", "NO-FILE"],
    "docs/index.md": ["../examples/no_file.py", "../README.md#no-heading-3", "no-picture.png"],
}


def built(page):
    return (ROOT / "build/site" / page).read_text()


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def keys_of(annotation):
    """The names of the fields of all dataclasses in a type, at any depth."""
    if not dataclasses.is_dataclass(annotation):
        return {key for argument in typing.get_args(annotation) for key in keys_of(argument)}
    keys = set()
    for name, field_type in typing.get_type_hints(annotation).items():
        keys |= {"_target_"} if name == "target" and "Target" in str(field_type) else {name}
        if "Target" not in str(field_type):  # its keys are those of the user's own class
            keys |= keys_of(field_type)
    return keys


def test_every_public_name_has_its_docstring_in_the_api_reference():
    parts = re.split(r'<h3 id="shardwright\.(\w+)"', built("api.html"))
    entries = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert sorted(entries) == sorted(PUBLIC_NAMES)
    assert [name for name, entry in entries.items() if "<p>" not in entry] == []


def test_the_examples_of_docstrings_are_shown_as_code():
    page = built("api.html")
    assert ">>> model = sw.shard(" in text_of(page)
    assert "<blockquote>" not in page and "```" not in page


def test_every_config_file_is_in_the_config_reference_once():
    page = text_of(built("config.html"))
    files = list((ROOT / "conf").rglob("*.yaml"))
    assert len(files) > 20
    for file in files:
        name = file.relative_to(ROOT).as_posix()
        content = file.read_text().removeprefix("# @package _global_\n")
        assert page.count(name + content) == 1, f"docs/config.md needs one link to {name}"


def test_every_key_of_the_schema_is_in_the_config_reference():
    page = built("config.html")
    in_files = re.findall(r"^ *(\w+):", text_of(page), re.MULTILINE)
    in_prose = re.findall(r"<code>(\w+)</code>", page)
    keys = keys_of(Config)
    assert {"seed", "warmup_steps", "keep_value", "cross_rank", "cache_rows"} <= keys
    assert keys - {*in_files, *in_prose} == set()


def test_a_broken_link_fails_the_build(tmp_path):
    for name in ("docs", "conf", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("mkdocs.yml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "docs/api.md").write_text("# API reference\n")  # the slow page
    for name, targets in BROKEN_LINKS.items():
        with (tmp_path / name).open("a") as page:
            page.writelines(f"\n[link]({target})\n" for target in targets)
    output = call("mkdocs", "build", cwd=tmp_path, ok=False).stderr
    warnings = "\n".join(line for line in output.splitlines() if line.startswith("WARNING"))
    for targets in BROKEN_LINKS.values():
        assert [t for t in targets if re.split("[/#]", t)[-1] not in warnings] == []
