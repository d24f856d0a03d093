"""A text file in any usual compression and encoding, as UTF-8 blocks that end where a row does."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import ShardwrightError

MAX_LINE_BYTES = 2**22
BLOCK_BYTES = 2**24 - 2**20

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2"}
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "backslashreplace") for byte in range(128, 256)
}


class Lines(NamedTuple):
    text: bytes  # ends with a newline
    first: int  # the number of its first line, from 1
    share: float  # of the file, up to here


def as_utf8(text: bytes) -> bytes:
    """What is not UTF-8 is taken to be Windows-1252."""
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError:
        return text.decode(errors="surrogateescape").translate(_WINDOWS_1252).encode()
    return text


def head_of(path: Path) -> str:
    """Whole lines from the start of the file, or all of it."""
    text = next(blocks_of(path, least=1), Lines(b"", 1, 1)).text
    if b"\0" in text[:1000].partition(b"\n")[0]:
        raise ShardwrightError(f"{path} is neither text nor Parquet")
    return as_utf8(text).decode()


def blocks_of(
    path: Path, end_of_rows: Callable[[bytes], int] | None = None, skip: int = 0, least: int = 0
) -> Iterator[Lines]:
    """After `skip` lines. `end_of_rows` finds where the last whole row of some whole lines ends."""
    line, rest, size = 1, b"", 0
    parts: list[bytes] = []
    for read, share in _reads(path):
        if len(rest) + read.find(b"\n") % (len(read) + 1) > MAX_LINE_BYTES:
            raise _too_long(path, line + sum(part.count(b"\n") for part in parts))
        text = rest + read
        while line <= skip and b"\n" in text:
            text, line = text.partition(b"\n")[2], line + 1
        end = text.rfind(b"\n") + 1
        end = end_of_rows(text[:end]) if end_of_rows else end
        parts.append(text[:end])
        rest, size = text[end:], size + end
        if size >= (least or BLOCK_BYTES):
            block = b"".join(parts)
            yield Lines(block, line, share)
            line, parts, size = line + newlines(block), [], 0
    last = b"".join(parts)
    if rest := rest.strip(b"\x1a"):  # DOS's mark for the end of a file
        rest += b"\n"
        if end_of_rows and end_of_rows(rest) < len(rest):
            number = line + last.count(b"\n")
            raise ShardwrightError(f"{path}, line {number}: a quote is never closed")
    if last or (rest and line > skip):
        yield Lines(last + rest, line, 1)


def newlines(text: bytes) -> int:
    """Several times as fast as `count`, in parts whose comparison stays in the CPU's cache."""
    parts = np.array_split(np.frombuffer(text, np.uint8), 1 + len(text) // 2**17)
    return sum(int(np.count_nonzero(part == 10)) for part in parts)


def _too_long(path: Path, line: int) -> ShardwrightError:
    return ShardwrightError(
        f"{path}, line {line}: longer than {MAX_LINE_BYTES:,} bytes, or a quote is never closed"
    )


def _reads(path: Path) -> Iterator[tuple[bytes, float]]:
    """Pieces without a byte-order mark and with plain newlines, and how far the file is read."""
    with pa.OSFile(str(path)) as file:
        magic, size = file.read_at(4, 0), file.size()
        file.seek(0)
        codec = next((name for m, name in _COMPRESSIONS.items() if magic.startswith(m)), None)
        stream = pa.CompressedInputStream(file, codec) if codec else file
        step = min(MAX_LINE_BYTES, BLOCK_BYTES)
        read = stream.read(step)
        wide = _utf16(read)
        decoder = codecs.getincrementaldecoder(wide)() if wide else None
        read, newline, held = read.removeprefix(codecs.BOM_UTF8), None, b""
        while read:
            text = held + (decoder.decode(read).encode() if decoder else read)
            newline = newline or (b"\r" if b"\r" in text and b"\n" not in text else b"\n")
            held = b""
            if newline == b"\r":
                text = text.replace(b"\r", b"\n")
            elif b"\r" in text:
                held = b"\r" * text.endswith(b"\r")
                text = text.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r\n", b"\n")
            yield text, file.tell() / size
            read = stream.read(step)


def _utf16(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if re.match(rb"([ -~]\0){4}", start) else None
