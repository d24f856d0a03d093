"""Telling a URL from a path, and keeping credentials out of it."""

import re

from shardwright.errors import ShardwrightError

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_PASSWORD = re.compile(r"\b[a-z][a-z0-9+]+://[^/@:\s]*:(?!\d+/)[^@\s]*@")
_BROKEN_URL = re.compile(r"(s3|gs|gcs|abfss?|hdfs|file):/(?!/)", re.IGNORECASE)
_OPTION = re.compile(r"[?&](\w+)=")
_HARMLESS_OPTIONS = ("region", "scheme", "endpoint_override")


def is_url(name: str | None) -> bool:
    return name is not None and _URL.match(name) is not None


def split_options(url: str) -> tuple[str, str]:
    """The place, and the options from their `?` on. Any other `?` is a glob's."""
    options = _OPTION.search(url)
    return (url[: options.start()], url[options.start() :]) if options else (url, "")


def join_url(url: str, name: str) -> str:
    place, options = split_options(url)
    return f"{place.rstrip('/')}/{name}{options}"


def refuse_broken_url(key: str, text: str) -> None:
    """It would pass for a local path, and `pathlib` makes such a one of any URL."""
    if broken := _BROKEN_URL.match(text):
        raise ShardwrightError(f"{key}: a URL begins with {broken[1].lower()}://, not {broken[0]}")


def refuse_credentials(key: str, text: str) -> None:
    """Settings are stored and shown, so none may hold a secret. The error leaves `text` out."""
    start = _URL.search(text)
    options = _OPTION.findall(text, start.end()) if start else []
    if _PASSWORD.search(text) or set(options) - set(_HARMLESS_OPTIONS):
        raise ShardwrightError(
            f"{key}: the URL may hold a credential, and settings are stored with the run. Give "
            "credentials in the environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
            f"A URL's only options are {', '.join(_HARMLESS_OPTIONS)}."
        )
