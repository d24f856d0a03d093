"""A text file in any usual compression and encoding, as UTF-8 blocks that end where a row does."""

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import ShardwrightError
from shardwright.text_encoding import as_text, encoding_of

MAX_LINE_BYTES = 2**22
BLOCK_BYTES = 2**24 - 2**20

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2"}
_SAMPLE_BYTES = 4096  # of text whose encoding is to be found


class Lines(NamedTuple):
    text: bytes  # ends with a newline
    first: int  # the number of its first line, from 1
    progress: float  # the fraction of the file that is read, up to here


def head_of(path: Path) -> str:
    """Whole lines from the start of the file, or all of it."""
    lines = next(blocks_of(path, min_bytes=1), Lines(b"", first=1, progress=1))
    if b"\0" in lines.text[:1000].partition(b"\n")[0]:
        raise ShardwrightError(f"{path} is not text, Parquet or Feather")
    return as_text(lines.text)


def blocks_of(
    path: Path,
    end_of_rows: Callable[[bytes], int] | None = None,
    skip: int = 0,
    min_bytes: int = 0,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> Iterator[Lines]:
    """Blocks of whole rows after `skip` lines, of `min_bytes` or more, by default `BLOCK_BYTES`.

    `end_of_rows` finds where the last whole row of some whole lines ends.
    """
    line = 1  # the number of the next block's first line
    chunks: list[bytes] = []  # the next block's rows so far
    size = 0  # of `chunks`
    tail = b""  # the start of a row that the next read goes on with
    for data, progress in _reads(path):
        first_newline = data.find(b"\n")
        first_line_bytes = first_newline if first_newline >= 0 else len(data)
        if len(tail) + first_line_bytes > max_line_bytes:
            number = line + sum(chunk.count(b"\n") for chunk in chunks)
            other_cause = ", or a quote is never closed" if end_of_rows else ""
            raise ShardwrightError(
                f"{path}, line {number}: longer than {max_line_bytes:,} bytes{other_cause}"
            )
        text = tail + data
        while line <= skip and b"\n" in text:
            text = text.partition(b"\n")[2]
            line += 1
        end = text.rfind(b"\n") + 1
        if end_of_rows:
            end = end_of_rows(text[:end])
        chunks.append(text[:end])
        size += end
        tail = text[end:]
        if size >= (min_bytes or BLOCK_BYTES):
            block = b"".join(chunks)
            yield Lines(block, line, progress)
            line += newlines(block)
            chunks = []
            size = 0
    last_block = b"".join(chunks)
    tail = tail.strip(b"\x1a")  # DOS's mark for the end of a file
    if tail:
        tail += b"\n"
        if end_of_rows and end_of_rows(tail) < len(tail):
            number = line + last_block.count(b"\n")
            raise ShardwrightError(f"{path}, line {number}: a quote is never closed")
    if last_block or (tail and line > skip):
        yield Lines(last_block + tail, line, progress=1)


def newlines(text: bytes) -> int:
    """Count newlines, in chunks that stay in the CPU's cache: several times as fast as `count`."""
    chunks = np.array_split(np.frombuffer(text, np.uint8), 1 + len(text) // 2**17)
    return sum(int(np.count_nonzero(chunk == ord("\n"))) for chunk in chunks)


def _reads(path: Path) -> Iterator[tuple[bytes, float]]:
    """Chunks without a byte-order mark and with plain newlines, and how far the file is read."""
    with pa.OSFile(str(path)) as file:
        magic = file.read_at(4, 0)
        size = file.size()
        file.seek(0)
        codec = next(
            (name for prefix, name in _COMPRESSIONS.items() if magic.startswith(prefix)), None
        )
        stream = pa.CompressedInputStream(file, codec) if codec else file
        read_bytes = min(MAX_LINE_BYTES, BLOCK_BYTES)
        data = stream.read(read_bytes)
        decoder = _wide_decoder(data)
        data = data.removeprefix(codecs.BOM_UTF8)
        newline = None  # decided by the first chunk
        carry = b""  # a carriage return whose line feed may start the next chunk
        while data:
            text = carry + (decoder.decode(data).encode() if decoder else data)
            if newline is None:
                newline = b"\r" if b"\r" in text and b"\n" not in text else b"\n"
            carry = b""
            if newline == b"\r":
                text = text.replace(b"\r", b"\n")
            elif b"\r" in text:
                if text.endswith(b"\r"):
                    carry = b"\r"
                text = text.removesuffix(carry).replace(b"\r\n", b"\n").replace(b"\r\n", b"\n")
            yield text, file.tell() / size
            data = stream.read(read_bytes)


def _wide_decoder(start: bytes) -> codecs.IncrementalDecoder | None:
    """A decoder if the file is UTF-16, which cannot be cut into lines before it is decoded."""
    encoding = encoding_of(start[:_SAMPLE_BYTES])
    return codecs.getincrementaldecoder(encoding)() if encoding.startswith("utf-16") else None
