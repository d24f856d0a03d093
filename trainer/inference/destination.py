"""Where a command writes its output: never over an input, and whole or not at all."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from shardwright.errors import ShardwrightError
from shardwright.file_io import check_writable, file_errors, fsync, replacing
from shardwright.trainer.remote.store import Store
from shardwright.urls import split_options

_STDOUT = 1
_STDERR = 2
_PARTIAL = ".partial"
_DESCRIPTIONS = ("model.json", "config.json")  # without its own, an export does not load


class Destination:
    """The path that the config's `key` names, or its default.

    Making one refuses a path among `inputs`, and one that may not be written. So make it before
    the work.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = (), key: str = "to") -> None:
        self.path = path
        self._key = key
        with self._writing():
            if path.is_file():
                for file in inputs:
                    if os.path.exists(file) and path.samefile(file):
                        raise ShardwrightError(
                            f"{key}: {path} is an input or a file of the run, and would be "
                            "overwritten. Choose another path."
                        )
            self._descriptor = _standard_descriptor(path)
            if self._descriptor is None:
                check_writable(path)

    def say(self, text: str) -> None:
        """Print a message, apart from the output if that goes to standard output."""
        print(text, file=sys.stderr if self._descriptor == _STDOUT else sys.stdout)

    @contextmanager
    def file(self) -> Iterator[TextIO]:
        """A text file to write. A stream is written to at once, and a plain file is replaced."""
        path = self.path
        with self._writing():
            if self._descriptor is not None:  # opened anew, it would have a position of its own
                with open(self._descriptor, "w", encoding="utf-8", closefd=False) as file:
                    yield file
            elif _is_stream(path):
                with path.open("a", encoding="utf-8") as file:
                    yield file
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
                    yield file

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """A hidden folder to fill with files, which appear at `path` once all are written."""
        target = Path(os.path.realpath(self.path))
        with self._writing():
            # An empty folder that exists is filled, not replaced: it may be a mount point.
            existed = target.exists()
            if existed and not (target.is_dir() and _is_empty_or_half_filled(target)):
                raise ShardwrightError(
                    f"{self.path} exists already: remove it, or give {self._key}=PATH"
                )
            partial = target / _PARTIAL if existed else target.with_name(f".{target.name}.partial")
            try:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                yield partial
                files = _description_last(partial)
                for file in files:
                    fsync(file)
                if existed:
                    for file in files:
                        file.rename(target / file.name)
                else:
                    partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def _writing(self) -> AbstractContextManager[None]:
        return file_errors(f"cannot write {self.path}", f"{self._key}=PATH writes elsewhere.")


class StoreDestination:
    """As `Destination`, for a URL. The output is written to a temporary folder, and uploaded."""

    def __init__(self, url: str, inputs: Iterable[str]) -> None:
        self._store = Store(url, "to")
        self.path = self._store.url.rstrip("/")
        for name in inputs:
            place = split_options(name)[0].rstrip("/")
            if fnmatchcase(self.path, place) or self.path.startswith(f"{place}/"):
                raise ShardwrightError(
                    f"to: {self.path} is among the inputs or the files of the run. Choose another."
                )
        self._store.file()  # a store that refuses us does so before the work

    def say(self, text: str) -> None:
        print(text)

    @contextmanager
    def file(self) -> Iterator[TextIO]:
        with self._scratch() as scratch:
            with (scratch / "output").open("w", encoding="utf-8") as file:
                yield file
            self._store.upload(scratch / "output")

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """A store cannot rename, so the files count as there once their description is.

        Those of an upload that was cut short are replaced.
        """
        exists = ShardwrightError(f"{self.path} exists already: remove it, or give another to=URL")
        if self._store.file() or (present := set(self._store.files())) & set(_DESCRIPTIONS):
            raise exists
        with self._scratch() as scratch:
            yield scratch
            files = _description_last(scratch)
            if {name for name in present if name[0] != "."} - {file.name for file in files}:
                raise exists
            for file in files:
                self._store.upload(file, file.name)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        advice = "TMPDIR=FOLDER names another place for them."
        with (
            file_errors(f"cannot write the files for {self.path}", advice),
            TemporaryDirectory() as name,
        ):
            yield Path(name)


def _description_last(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda file: (file.name in _DESCRIPTIONS, file.name))


def _is_empty_or_half_filled(folder: Path) -> bool:
    """It is half filled if a kill came while the files were moved in, before the description."""
    is_half_filled = any((folder / _PARTIAL / name).exists() for name in _DESCRIPTIONS)
    return is_half_filled or not set(os.listdir(folder)) - {_PARTIAL}


def _standard_descriptor(path: Path) -> int | None:
    """That of standard output or standard error, if `path` is one of them."""
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or a file that the shell has opened, as /dev/fd/3."""
    if os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
        return True
    return path.exists() and not path.is_file()
