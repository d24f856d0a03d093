"""Programs written against a release keep working: its interface may grow, and never shrinks."""

import pytest

import shardwright as sw
from tests.support import interface
from tests.support.commands import ROOT

RELEASES = sorted((ROOT / "tests/stored").glob("interface_*.txt"))


def test_all_that_was_released_is_still_offered(tmp_path):
    now = interface.offered(tmp_path)
    assert RELEASES
    for release in RELEASES:
        assert interface.broken(set(release.read_text().splitlines()), now) == [], release.name


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda model, max_norm, norm_type=2.0, foreach=None: None, False),
        (lambda model, max_norm=1.0, norm_type=2.0: None, False),
        (lambda model, max_norm: None, True),
        (lambda model, limit, norm_type=2.0: None, True),
        (lambda model, max_norm, norm_type=1.0: None, True),
        (lambda model, max_norm, *, norm_type=2.0: None, True),
        (lambda model, max_norm, norm_type=2.0, *, group: None, True),
    ],
)
def test_an_addition_passes_and_a_removal_fails(changed, breaks, monkeypatch):
    released = set(interface.library())
    monkeypatch.setitem(vars(sw), "clip_grad_norm_", changed)
    assert bool(interface.broken(released, set(interface.library()))) == breaks
