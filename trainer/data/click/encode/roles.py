"""Infers the columns' roles from the first rows."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.conf.data_schema import ClickFiles, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import (
    as_text,
    computable,
    holds,
    is_binary,
)
from shardwright.trainer.data.click.encode.list_forms import looks_like_vectors, with_list_forms
from shardwright.trainer.data.click.encode.lists import are_printed_lists, as_lists, is_list
from shardwright.trainer.data.click.encode.sample import Sample, first_rows, is_index
from shardwright.trainer.data.click.encode.whole_numbers import BOTH, FEW_VALUES, Verdict, judge
from shardwright.trainer.data.click.recipe import ROLES, Roles
from shardwright.trainer.data.click.resolving import separator_of
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats import criteo
from shardwright.trainer.data.formats.criteo_names import COUNTS, IDS
from shardwright.trainer.data.formats.names import plain
from shardwright.trainer.data.formats.partitioned import Partitioned
from shardwright.trainer.data.formats.source import Source

ENOUGH_ROWS = 50  # to say that a column is unique, or gives the label away
UNIQUE_SHARE = 0.99  # of distinct values among the rows, from which a column counts as unique

_SAMPLE_LISTS = 2**12

_VECTORS = "of lists of numbers that are not whole"
_ROLE_OF_TYPE = {"token": "categorical", "token_seq": "multi_valued", "float_seq": _VECTORS}
_OBJECT = r"""^(\{\s*("[^"]*"|'[^']*')\s*:|\[\s*[\[{])"""
_ID_NAME = r"(.*[\W_])?(u?u?id|key|code|zip|sku|user|item|movie|product|customer|category)s?"
_ID_NAME += r"|.*(user|item|movie)id"
_COUNT_NAME = r"^(n|num|total|count)_|_(per|of)_"
_TIME_NAME = r"(.*[\W_])?(timestamp|datetime|date|ts)|time|.*ed_at"
_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ t]\d.*)?$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_IN_WORDS = rf"^(\d\d?[ -]{_MONTH}[ -]\d\d(\d\d)?|{_MONTH} \d\d?, \d{{4}})$"
# Also with units and separators, so that such a column is refused and not taken for ids.
_QUANTITY = (
    r"^[$€£]? ?[+\x{2212}(-]?[$€£]?(\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+|\d*)([.,]\d*)?"
    r"(e[+-]?\d+)?\)? ?[%€]?$"
)


class Inference(NamedTuple):
    roles: Roles
    left_out: dict[str, str]  # why, by column
    choices: dict[str, str]  # by column whose role was open to doubt: what it is taken for, and why


def infer_roles(sources: list[tuple[Path, Source]], config: ClickFiles, rules: Rules) -> Inference:
    if config.name == "criteo":
        _, source = sources[0]
        if isinstance(source, criteo.Arrays) and source.multi_valued:
            return Inference(Roles(COUNTS, multi_valued=tuple(source.multi_valued)), {}, {})
        return Inference(Roles(numeric=COUNTS, categorical=IDS), {}, {})
    if not isinstance(config, TableData):  # Avazu, where every feature is categorical
        _, source = sources[0]
        titles = [title.strip() for title in source.header if not is_index(title)]
        features = [title for title in titles if plain(title) not in ("id", "click")]
        return Inference(Roles(categorical=tuple(features)), {}, {})
    path, columns = first_rows(sources, config, rules)
    unvarying = _unvarying_partitions([source for _, source in sources])
    by_role: dict[str, list[str]] = {role: [] for role in ROLES}
    left_out = {}
    choices = {}
    role: str | Verdict
    for name, chunks in columns.items():
        try:
            if name in unvarying and name not in config.per_column:
                role = "the same in the folder of every training file"
            else:
                role = _role(name, chunks, config, rules)
        except pa.ArrowException:
            role = f"of type {chunks[0].type}"
        if isinstance(role, Verdict):
            role, choices[name] = role
        if role == _VECTORS and rules.numbers_in_lists:
            role = "of lists of unequal length: if they weigh ids, "
            role += f"+data.per_column.IDS={{weights:{name}}}"
        if role == BOTH:
            by_role["numeric"].append(name)
            by_role["categorical"].append(name)
        elif role in by_role:
            by_role[role].append(name)
        else:
            left_out[name] = role
    has_buckets = config.buckets and by_role["numeric"]
    if not (by_role["categorical"] or by_role["multi_valued"] or has_buckets):
        raise ShardwrightError(
            f"no column of {path} looks like ids: name some in data.categorical, and the numbers "
            "in data.numeric"
        )
    roles = Roles(
        numeric=tuple(by_role["numeric"]),
        categorical=tuple(by_role["categorical"]),
        multi_valued=tuple(by_role["multi_valued"]),
    )
    if rules.numbers_in_lists:
        roles, weighted = with_list_forms(roles, columns, config, rules)
        choices |= weighted
    return Inference(roles, left_out, choices)


def _unvarying_partitions(sources: list[Source]) -> set[str]:
    """The columns from folders that tell no file from another, such as one above all the data."""
    partitions = [source.constants if isinstance(source, Partitioned) else {} for source in sources]
    return {
        name
        for name, value in partitions[0].items()
        if all(partition.get(name) == value for partition in partitions)
    }


def _role(name: str, chunks: list[pa.Array], config: TableData, rules: Rules) -> str | Verdict:
    """A role, or a reason to give it none."""
    for chunk in filter(is_binary, chunks):
        chunk.cast(pa.string())  # raises for bytes that are no text, such as images
    chunks = [computable(chunk, rules) for chunk in chunks]
    override = config.per_column.get(name)
    is_map = any(pa.types.is_map(chunk.type) for chunk in chunks)  # it is read only if it is named
    if is_map or (override and (override.weighted is not None or override.weights)):
        return "multi_valued"
    is_named_id = name.endswith(":token_seq") or (override and (override.ids or override.table))
    may_be_vectors = rules.numbers_in_lists and not is_named_id
    if may_be_vectors and looks_like_vectors(chunks, separator_of(name, config, rules), rules):
        return Verdict("numeric", "vectors, since the cells hold equally many numbers")
    if any(pa.types.is_nested(chunk.type) for chunk in chunks):
        return _role_of_lists(chunks, config.value_separator, rules)
    if override and (override.buckets or override.transform or override.keep_value is not None):
        return "numeric"
    if override and override.value_separator:
        return "multi_valued"
    stem, colon, declared = name.rpartition(":")
    if rules.typed_titles and colon and declared in _ROLE_OF_TYPE:
        return _ROLE_OF_TYPE[declared]
    sample = Sample(chunks, rules)
    if rules.printed_lists and sample.share(r"^[\[{(]") > 0.5:
        if sample.share(_OBJECT) > 0.5:
            return "of objects, or of lists of lists"
        if sample.share_of(are_printed_lists(sample.distinct, config.value_separator)) > 0.5:
            return _role_of_lists(chunks, config.value_separator, rules)
    if sample.share(re.escape(config.value_separator)) > 0.01:
        return "multi_valued"
    if override:
        return "categorical"
    if not len(sample.distinct):
        return "empty in the first rows"
    if rules.by_value and sample.share(_DATE_IN_WORDS) > 0.9:
        return "a time"
    if rules.by_value:
        has_fractions = holds(sample.distinct, b".")
    else:
        has_fractions = pa.types.is_floating(chunks[0].type) or holds(as_text(chunks[0]), b".")
    if rules.typed_titles and colon and declared == "float":
        is_time = _role_of_values(stem, sample, rules, has_fractions=True) == "a time"
        return "a time" if is_time else "numeric"
    return _role_of_values(name, sample, rules, has_fractions=has_fractions)


def _role_of_lists(chunks: list[pa.Array], separator: str, rules: Rules) -> str:
    for chunk in chunks:
        inner = chunk.type.value_type if is_list(chunk) else chunk.type
        if pa.types.is_nested(inner) or (pa.types.is_floating(inner) and not rules.by_value):
            return f"of type {chunk.type}"
    if not rules.by_value:
        return "multi_valued"
    items = []
    rows_left = _SAMPLE_LISTS
    for chunk in chunks:
        items.append(pc.list_flatten(as_lists(chunk[:rows_left], separator, rules)))
        rows_left = max(0, rows_left - len(chunk))
    is_vector = Sample(items, rules).share(r"^-?\d*\.\d+(e[+-]?\d+)?$") > 0.5
    return _VECTORS if is_vector else "multi_valued"


def _role_of_values(
    name: str, sample: Sample, rules: Rules, *, has_fractions: bool
) -> str | Verdict:
    """The role of a column with one value a row."""
    share = sample.share
    rows = len(sample.codes)
    distinct = len(sample.distinct)
    snake_name = plain(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    if share(_DATE) > 0.9 or (re.fullmatch(_TIME_NAME, snake_name) and share(r"^\d{8}") > 0.9):
        return "a time"
    named_count = re.search(_COUNT_NAME, snake_name)
    named_id = re.fullmatch(_ID_NAME, snake_name) and not named_count
    quantity = share(_QUANTITY) > 0.9 and (not named_id or share(r"\d[.,]\d") > 0.1)
    if quantity and (has_fractions or share(r"[^\d-]")):
        return "numeric"
    if rows >= ENOUGH_ROWS and distinct >= UNIQUE_SHARE * rows:
        steps = np.zeros(1)
        if share(r"^\d+$") == 1:
            steps = np.diff(values.as_numbers(sample.distinct)[sample.codes])
        if not quantity or share(r"^\d{10}") or (steps > 0).all():
            return "unique to each row"
    if not quantity or share(r"^(0\d|\d{10})"):
        return "categorical"
    if rows // FEW_VALUES <= FEW_VALUES:  # too few to tell by their spread
        return "numeric"
    if not rules.integer_codes or share(r"^-?\d+$") < 1:
        return "categorical" if distinct <= FEW_VALUES else "numeric"
    if named_count and distinct > FEW_VALUES:
        return "numeric"
    return judge(values.as_numbers(sample.distinct), sample.counts)
