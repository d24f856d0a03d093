"""Infers the columns' roles from the first rows."""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.conf.schema import ClickFiles, TableData
from shardwright.errors import ShardwrightError
from shardwright.trainer.data.click.encode import values
from shardwright.trainer.data.click.encode.canonical import (
    as_text,
    canonical,
    computable,
    holds,
    is_binary,
)
from shardwright.trainer.data.click.encode.lists import are_printed_lists, as_lists, is_list
from shardwright.trainer.data.click.encode.parsing import SKIPPING_ADVICE
from shardwright.trainer.data.click.recipe import Roles, label_of
from shardwright.trainer.data.click.rules import Rules
from shardwright.trainer.data.formats import criteo
from shardwright.trainer.data.formats.criteo_names import COUNTS, IDS
from shardwright.trainer.data.formats.partitioned import Partitioned
from shardwright.trainer.data.formats.source import Source, find_columns, plain, reading

ENOUGH_ROWS = 50  # to say that a column is unique, or gives the label away
UNIQUE_SHARE = 0.99  # of distinct values among the rows, from which a column counts as unique

_FEW_VALUES = 10  # whole numbers that take no more values are categories
_SAMPLE_ROWS = 2**18
_SAMPLE_CELLS = 2**21
_SAMPLE_FILES = 64
_SAMPLE_LISTS = 2**12

_VECTORS = "of lists of numbers that are not whole"
_ROLE_OF_TYPE = {"token": "categorical", "token_seq": "multi_valued", "float_seq": _VECTORS}
_OBJECT = r"""^(\{\s*("[^"]*"|'[^']*')\s*:|\[\s*[\[{])"""
_INDEX = r"|unnamed:_\d+|__index_level_\d+__|_index_level_\d+_"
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


def infer_roles(
    sources: list[tuple[Path, Source]], config: ClickFiles, rules: Rules
) -> tuple[Roles, dict[str, str]]:
    """The roles, and why each of the other columns is left out."""
    if config.name == "criteo":
        _, source = sources[0]
        if isinstance(source, criteo.Arrays) and source.multi_valued:
            return Roles(numeric=COUNTS, multi_valued=tuple(source.multi_valued)), {}
        return Roles(numeric=COUNTS, categorical=IDS), {}
    if not isinstance(config, TableData):  # Avazu, where every feature is categorical
        _, source = sources[0]
        titles = [title.strip() for title in source.header if not is_index(title)]
        features = [title for title in titles if plain(title) not in ("id", label_of(config))]
        return Roles(categorical=tuple(features)), {}
    path, columns = _first_rows(sources, config, rules)
    unvarying = _unvarying_partitions([source for _, source in sources])
    by_role: dict[str, list[str]] = {role: [] for role in vars(Roles())}
    left_out = {}
    for name, chunks in columns.items():
        try:
            if name in unvarying and name not in config.per_column:
                role = "the same in the folder of every training file"
            else:
                role = _role(name, chunks, config, rules)
        except pa.ArrowException:
            role = f"of type {chunks[0].type}"
        if role in by_role:
            by_role[role].append(name)
        else:
            left_out[name] = role
    if not by_role["categorical"] + by_role["multi_valued"]:
        raise ShardwrightError(
            f"no column of {path} looks like ids: name some in data.categorical, and the numbers "
            "in data.numeric"
        )
    return Roles(**{role: tuple(names) for role, names in by_role.items()}), left_out


def is_index(title: str) -> bool:
    """Whether a column is a data frame's index, saved along with the data."""
    return re.fullmatch(_INDEX, plain(title)) is not None


def _unvarying_partitions(sources: list[Source]) -> set[str]:
    """The columns from folders that tell no file from another, such as one above all the data."""
    partitions = [source.constants if isinstance(source, Partitioned) else {} for source in sources]
    return {
        name
        for name, value in partitions[0].items()
        if all(partition.get(name) == value for partition in partitions)
    }


def _first_rows(
    sources: list[tuple[Path, Source]], config: TableData, rules: Rules
) -> tuple[Path, dict[str, list[pa.Array]]]:
    """The first file that has rows, and the first rows of its columns that have no role yet.

    A column comes in chunks, whose types may differ as their files' do.
    """
    taken = {config.label: "data.label"}
    if config.weight:
        taken[config.weight] = "data.weight"
    columns: dict[str, list[pa.Array]] = {}
    first_path = None
    rows = 0
    for files_read, (path, source) in enumerate(sources, 1):
        # Only the first file must have the ignored columns, which shows a mistyped name.
        ignored = {} if first_path else dict.fromkeys(config.ignore, "data.ignore")
        assigned = find_columns(path, source, taken | ignored)
        unassigned = {
            position: title.strip()
            for position, title in enumerate(source.header)
            if position not in assigned and not is_index(title) and title not in source.unusable
        }
        if first_path:
            spelled = {plain(name): name for name in columns}
            unassigned = {
                position: name if name in columns else spelled[plain(name)]
                for position, name in unassigned.items()
                if plain(name) in spelled
            }
        limit = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(1, len(columns or unassigned)))
        with reading(path):
            # The label is read too, so that there is always a column to count rows in.
            for block in source.blocks([*unassigned, assigned[0]]):
                batch = block.parse()
                if batch.malformed and not config.skip_malformed:
                    raise ShardwrightError(f"{path}, {batch.first_malformed}{SKIPPING_ADVICE}")
                if not len(batch.columns[0]):
                    break
                first_path = first_path or path
                for name, column in zip(unassigned.values(), batch.columns, strict=False):
                    chunk = column[: limit - rows] if rules.by_value else column
                    columns.setdefault(name, []).append(chunk)
                rows += len(batch.columns[0])
                if rows >= limit or not rules.by_value:  # the first rules saw one block
                    return first_path, columns
        if first_path and files_read >= _SAMPLE_FILES:
            break
    if first_path is None:
        raise ShardwrightError(f"data.path: {sources[0][0]} holds no rows")
    return first_path, columns


class _Sample:
    """A column's values that are not missing, as lower-case ids."""

    def __init__(self, chunks: list[pa.Array], rules: Rules) -> None:
        spellings: list[pa.Array] = []
        codes = []  # each row's index among the spellings of all chunks
        for _, alike in groupby(chunks, key=lambda chunk: chunk.type):
            column = computable(pa.concat_arrays(list(alike)), rules)
            if pa.types.is_null(column.type):
                continue
            coded = column.dictionary_encode(null_encoding="encode")
            codes.append(coded.indices.to_numpy() + sum(map(len, spellings)))
            spellings.append(pc.utf8_lower(canonical(coded.dictionary, rules)))
        text = pa.chunked_array(spellings, pa.string()).combine_chunks()
        ids = pc.if_else(pc.is_in(text, values.MISSING), None, text).dictionary_encode()
        by_row = ids.indices.fill_null(-1).to_numpy()[np.concatenate([np.empty(0, int), *codes])]
        self.distinct = ids.dictionary
        self.codes = by_row[by_row >= 0]  # each value's index in `distinct`, in the rows' order
        self._counts = np.bincount(self.codes, minlength=len(self.distinct))

    def share(self, pattern: str) -> float:
        """The fraction of the values that match."""
        return self.share_of(pc.match_substring_regex(self.distinct, pattern))

    def share_of(self, mask: pa.Array) -> float:
        """The fraction of the values that a mask over `distinct` marks."""
        return float(self._counts[np.flatnonzero(mask)].sum() / max(1, len(self.codes)))


def _role(name: str, chunks: list[pa.Array], config: TableData, rules: Rules) -> str:
    """A role, or a reason to give it none."""
    for chunk in filter(is_binary, chunks):
        chunk.cast(pa.string())  # raises for bytes that are no text, such as images
    chunks = [computable(chunk, rules) for chunk in chunks]
    override = config.per_column.get(name)
    if any(pa.types.is_nested(chunk.type) for chunk in chunks):
        return _role_of_lists(chunks, config.value_separator, rules)
    if override and (override.buckets or override.transform):
        return "numeric"
    if override and override.value_separator:
        return "multi_valued"
    stem, colon, declared = name.rpartition(":")
    if rules.typed_titles and colon and declared in _ROLE_OF_TYPE:
        return _ROLE_OF_TYPE[declared]
    sample = _Sample(chunks, rules)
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
        is_time = _role_of_values(stem, sample, has_fractions=True) == "a time"
        return "a time" if is_time else "numeric"
    return _role_of_values(name, sample, has_fractions=has_fractions)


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
    is_vector = _Sample(items, rules).share(r"^-?\d*\.\d+(e[+-]?\d+)?$") > 0.5
    return _VECTORS if is_vector else "multi_valued"


def _role_of_values(name: str, sample: _Sample, *, has_fractions: bool) -> str:
    """The role of a column with one value a row."""
    share = sample.share
    rows = len(sample.codes)
    distinct = len(sample.distinct)
    snake_name = plain(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    if share(_DATE) > 0.9 or (re.fullmatch(_TIME_NAME, snake_name) and share(r"^\d{8}") > 0.9):
        return "a time"
    named_id = re.fullmatch(_ID_NAME, snake_name) and not re.search(_COUNT_NAME, snake_name)
    quantity = share(_QUANTITY) > 0.9 and (not named_id or share(r"\d[.,]\d") > 0.1)
    if quantity and (has_fractions or share(r"[^\d-]")):
        return "numeric"
    if rows >= ENOUGH_ROWS and distinct >= UNIQUE_SHARE * rows:
        steps = np.zeros(1)
        if share(r"^\d+$") == 1:
            steps = np.diff(values.as_numbers(sample.distinct)[sample.codes])
        if not quantity or share(r"^\d{10}") or (steps > 0).all():
            return "unique to each row"
    few_values = distinct <= _FEW_VALUES and rows // _FEW_VALUES > _FEW_VALUES
    looks_like_codes = share(r"^(0\d|\d{10})") or few_values
    return "numeric" if quantity and not looks_like_codes else "categorical"
