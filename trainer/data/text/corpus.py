"""Reads plain text: a paragraph a line, and a blank line between documents."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwright.errors import ShardwrightError
from shardwright.text_encoding import as_text
from shardwright.trainer.data.formats.lines import blocks_of
from shardwright.trainer.data.formats.source import reading

MAX_LINE_BYTES = 2**26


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
    with reading(path):
        for lines in blocks_of(path, min_bytes=1, max_line_bytes=MAX_LINE_BYTES):
            text = as_text(lines.text)
            for number, line in enumerate(io.StringIO(text, newline=None), lines.first):
                if "\0" in line:
                    raise ShardwrightError(f"{path}, line {number:,}: not text (it has NUL bytes)")
                yield line
