"""Reading the small files that people write or edit for the planner."""

import functools
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from shardwright.errors import ShardwrightError
from shardwright.text_encoding import as_text

_T = TypeVar("_T")

MAX_BYTES = 2**27


def read_text(name: str, key: str) -> str:
    """The file that the config's `key` names, in whichever usual encoding it was saved."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShardwrightError(f"{key}: cannot read '{name}': {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ShardwrightError(f"{key}: '{name}' is larger than {MAX_BYTES // 2**20} MiB")
    return as_text(content)


def validated(kind: type[_T], fields: object, complaint: str) -> _T:
    """`fields` as the dataclass `kind`, or an error that says where they differ from it."""
    try:
        return cast(_T, _adapter_of(cast(type, kind)).validate_python(fields))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        if where:
            complaint += f" at {where}"
        raise ShardwrightError(f"{complaint}: {first['msg']}") from None


@functools.cache
def _adapter_of(kind: type) -> TypeAdapter[Any]:
    """Building one takes far longer than validating a plan with it."""
    return TypeAdapter(kind)
