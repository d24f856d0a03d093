"""The versions of the rules by which cells become ids, and columns get their roles.

A model's rows mean nothing under other rules, so a run keeps the version that it began with, and
a released version never changes. To change a rule, add a field and a version that sets it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Rewrite(NamedTuple):
    """Turns one spelling of a value into its id. Arrow and Python's `re` must read it alike."""

    marker: str  # is in every text that matches, and is far quicker to look for
    pattern: str
    replacement: str


@dataclass(frozen=True)
class Rules:
    version: int
    rewrites: tuple[Rewrite, ...]  # applied in order, to an id's text
    # A column's values decide its ids and its role, and its type and its file do not.
    by_value: bool = False
    printed_lists: bool = False  # a multi-valued cell may be ["a", "b"] or {a,b}
    partitions: bool = False  # folders such as country=DE give columns
    typed_titles: bool = False  # user_id:token gives a role, as in RecBole's files
    integer_codes: bool = False  # how whole numbers are spread tells codes from quantities
    numbers_in_lists: bool = False  # vectors, and weights beside ids, are found by their values
    hides_ids: bool = False  # training sometimes reads a known id as unknown: see hiding.py


_TIME = r"^((?:[0-9]{4}-[0-9]{2}-[0-9]{2}T)?[0-9]{2}:[0-9]{2}:[0-9]{2}"
_ZONE = r"(Z|[+-][0-9:]{2,5}|)$"

_FIRST = Rules(1, rewrites=(Rewrite(".", r"^(-?[0-9]+)\.0$", r"\1"),))
_SECOND = replace(
    _FIRST,
    version=2,
    rewrites=(
        Rewrite(".", r"^(-?[0-9]+)\.0*$", r"\1"),
        Rewrite("-", r"^(?:-0|0E-[0-9]+)$", "0"),  # 0E-18 is how a decimal zero is printed
        Rewrite("True", r"^True$", "true"),
        Rewrite("TRUE", r"^TRUE$", "true"),
        Rewrite("False", r"^False$", "false"),
        Rewrite("FALSE", r"^FALSE$", "false"),
        Rewrite("NaN", r"^NaN$", ""),
        Rewrite("nan", r"^nan$", ""),
        # A time is in ISO form, without trailing zeros or a zone of UTC. Midnight is its date.
        Rewrite(":", r"^([0-9]{4}-[0-9]{2}-[0-9]{2}) ([0-9]{2}:[0-9]{2}:[0-9]{2})", r"\1T\2"),
        Rewrite(":", _TIME + r")(?:(\.[0-9]*[1-9])0*|\.0+)" + _ZONE, r"\1\2\3"),
        Rewrite(":", _TIME + r"[.0-9]*)(?:Z|\+00|\+00:?00)$", r"\1"),
        Rewrite(":", _TIME + r"[.0-9]*[+-][0-9]{2})([0-9]{2})$", r"\1:\2"),
        Rewrite(":", r"^([0-9]{4}-[0-9]{2}-[0-9]{2})T00:00:00$", r"\1"),
    ),
    by_value=True,
    printed_lists=True,
    partitions=True,
    typed_titles=True,
)
_THIRD = replace(_SECOND, version=3, integer_codes=True, numbers_in_lists=True, hides_ids=True)

RULES = {rules.version: rules for rules in (_FIRST, _SECOND, _THIRD)}
LATEST = max(RULES)  # that a new run takes
