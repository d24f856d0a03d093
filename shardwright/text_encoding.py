"""Bytes as text, in the encodings in which people save files."""

# No others, since a free guess could read one name in two ways, and so give it two ids.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")

DETECTOR_BYTES = 32 * 2**20  # what chardet and its models add to a process


def encoding_of(content: bytes) -> str:
    """Python's name for the encoding of these bytes. Text full of control characters is UTF-8."""
    import chardet  # here, since most ranks read no text

    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] or "utf-8"


def as_text(content: bytes) -> str:
    """A byte that has no character, as five in Windows-1252 do not, reads as its escape."""
    return content.decode(encoding_of(content), "backslashreplace")
