"""The encoding of text, and the small files that people write or edit for the planner."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from shardwright.errors import ShardwrightError

_T = TypeVar("_T")

MAX_BYTES = 2**27

# No others, since a free guess could read one name in two ways, and so give it two ids.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def encoding_of(sample: bytes) -> str:
    """Python's name for the encoding of these bytes. Raises `UnicodeError` if they are no text."""
    if sample.isascii() and b"\0" not in sample:  # spares a rank the memory of chardet's models
        return "utf-8"
    import chardet

    encoding = chardet.detect(
        sample, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return encoding


def read_text(name: str, key: str) -> str:
    """The file that the config's `key` names, in whichever usual encoding it was saved."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShardwrightError(f"{key}: cannot read '{name}': {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ShardwrightError(f"{key}: '{name}' is larger than {MAX_BYTES // 2**20} MiB")
    try:
        return content.decode(encoding_of(content))
    except UnicodeError as error:
        raise ShardwrightError(f"{key}: cannot read '{name}': {error}") from None


def validated(kind: type[_T], fields: object, complaint: str) -> _T:
    """`fields` as the dataclass `kind`, or an error that says where they differ from it."""
    try:
        return TypeAdapter(kind).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        if where:
            complaint += f" at {where}"
        raise ShardwrightError(f"{complaint}: {first['msg']}") from None
