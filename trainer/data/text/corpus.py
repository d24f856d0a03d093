"""Reads plain text: a paragraph a line, and a blank line between documents."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwright.errors import ShardwrightError

MAX_LINE_CHARACTERS = 2**24


def paragraphs(files: Sequence[Path]) -> Iterator[tuple[bool, str]]:
    """Each paragraph, and whether it opens a document. A file always opens one."""
    for path in files:
        starts_document = True
        for line in _lines(path):
            text = line.replace("\ufeff", "").strip()
            if text:
                yield starts_document, text
            starts_document = not text


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as probe:
            opener = gzip.open if probe.read(2) == b"\x1f\x8b" else open
        with opener(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
            for number, line in enumerate(lines, 1):
                if problem := _problem(line):
                    raise ShardwrightError(f"{path}, line {number:,}: {problem}")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise ShardwrightError(f"cannot read {path}: {error}") from None


def _problem(line: str) -> str | None:
    """Why the line cannot be used, or None if it can."""
    if len(line) == MAX_LINE_CHARACTERS:
        return f"longer than {MAX_LINE_CHARACTERS - 1:,} characters. Put a paragraph on each line."
    try:
        line.encode()
    except UnicodeEncodeError as error:
        byte = ord(line[error.start]) & 0xFF
        return f"not UTF-8 (byte 0x{byte:02x}). Save the file as UTF-8, or convert it with iconv."
    if "\0" in line:
        return "not UTF-8 text (it has NUL bytes, as UTF-16 does)"
    return None
