"""Bytes as text, in the encodings in which people save files."""

import re

# No others, since a free guess could read one name in two ways, and so give it two ids.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")

_NOT_ASCII = re.compile(rb"[\x80-\xff][\x80-\xff]*")  # twice as quick to search for as with +


def encoding_of(content: bytes) -> str:
    """Python's name for the encoding of these bytes. Raises `UnicodeError` if they are no text."""
    if content.isascii() and b"\0" not in content:  # spares a rank the 35 MB of chardet's models
        return "utf-8"
    import chardet

    encoding = chardet.detect(
        content, max_bytes=len(content), include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return encoding


def as_utf8(text: bytes) -> bytes:
    """Lines in UTF-8, Windows-1252 or both, as in a file that was joined from several, in UTF-8.

    Only the runs of bytes that are not yet UTF-8 are converted, so a name reads alike everywhere.
    """
    if _is_utf8(text):
        return text
    runs = {match[0] for match in _NOT_ASCII.finditer(text)}
    others = sorted(run for run in runs if not _is_utf8(run))
    listed = b"\n%s\n" % b"\n".join(others)  # so that none is taken for a byte-order mark
    decoded = listed.decode(encoding_of(listed), "backslashreplace")  # five bytes have no character
    converted = dict(zip(others, decoded.encode().split(b"\n")[1:-1], strict=True))
    return _NOT_ASCII.sub(lambda match: converted.get(match[0], match[0]), text)


def _is_utf8(text: bytes) -> bool:
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError:
        return False
    return True
