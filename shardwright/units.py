"""Byte counts and times as people write and read them."""

import re

from shardwright.errors import ShardwrightError

MIB = 2**20
GIB = 2**30
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def parse_size(size: str | float) -> int:
    """Bytes in `16GiB`, `1.5 GB` or a plain number. GB is 10**9 and GiB is 2**30."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None or float(match[1]) < (1e-3 if match[2] else 1):
        raise ShardwrightError(f"'{size}' is not a size: write it as 16GiB, 500MB or in bytes")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    """`size` bytes to three figures, in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(size) < 1000 or unit == "PiB":
            break
        size /= 1024
    if unit == "B" or abs(size) >= 100:
        decimals = 0
    elif abs(size) >= 10:
        decimals = 1
    else:
        decimals = 2
    return f"{size:.{decimals}f} {unit}"


def format_milliseconds(seconds: float) -> str:
    if seconds >= 0.1:
        decimals = 0
    elif seconds >= 0.01:
        decimals = 1
    else:
        decimals = 2
    return f"{seconds * 1e3:,.{decimals}f} ms"
