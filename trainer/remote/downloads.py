"""Copies in the cache of files under a URL, so that readers need to know of paths alone."""

import glob
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from shardwright.conf.data_schema import PATH_KEYS
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.file_io import file_errors
from shardwright.trainer.cache_entries import cache_folder, hold, short_digest
from shardwright.trainer.remote.store import Store, StoredFile, download_changed
from shardwright.urls import is_url, split_options


@contextmanager
def download_folder(url: str, cache_dir: str | None) -> Iterator[Path]:
    """The cache's entry for `url`. One process at a time gets it, so ranks download it once."""
    cache = cache_folder(cache_dir)
    folder = cache / f"download-{short_digest(url)}"
    hold(folder, url)
    with file_errors(f"cannot download into {cache}"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield folder


def with_local_data(config: Config, train_key: str = "data.path") -> Config:
    """The config with a path for each URL of its data. `train_key` is where data.path came from."""
    data = config.data
    for name in PATH_KEYS:
        if is_url(url := getattr(data, name, None)):
            key = train_key if name == "path" else f"data.{name}"
            path = local_copy(str(url), key, getattr(data, "cache_dir", None))
            data = replace(data, **{name: path})  # type: ignore[arg-type]
    return replace(config, data=data)


def local_copy(url: str, key: str, cache_dir: str | None) -> str:
    """A path or glob that stands for the same files as the file, folder or glob `url`.

    It ends as the URL does, since names tell formats, and folders may give columns.
    """
    place, options = split_options(url)
    scheme, _, path = place.rstrip("/").partition("://")
    parts = path.split("/")
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    root = "/".join(parts[:fixed])
    pattern = "/".join(parts[fixed:])
    if not root or ".." in parts:
        raise ShardwrightError(f"{key}: '{place}' must name a bucket, and may not hold '..'")
    store = Store(f"{scheme}://{root}{options}", key)
    with download_folder(url, cache_dir) as folder:
        copy = folder / "files" / root.lstrip("/")
        files = _matching(store, pattern)
        if not files:
            raise ShardwrightError(f"{key}: '{place}' does not exist, or holds no files")
        wanted = {copy / name for name in files}
        for file in list((folder / "files").rglob("*")):
            if file.is_file() and file not in wanted:
                file.unlink()
        download_changed(store, files, copy)
    return posixpath.join(glob.escape(str(copy)), pattern) if pattern else str(copy)


def _matching(store: Store, pattern: str) -> dict[str, StoredFile]:
    """Here a `*` also matches a slash, so these may be more than the glob will take."""
    if not pattern:
        return {"": file} if (file := store.file()) else store.files()
    pattern = pattern.replace("**/", "*")
    return {
        name: file
        for name, file in store.files().items()
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
    }
