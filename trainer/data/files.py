"""Finding input files, and keeping what is prepared from them."""

import glob
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from shardwright.planner.errors import ShardwrightError
from shardwright.sharding.checkpoint.manifest import file_digest

_REFUSED = 3  # the exit status of a child that met bad input


@dataclass(frozen=True)
class Reuse:
    """Read data with the vocabularies and scaling of an earlier run."""

    assets: Path
    scoring: bool = False  # all rows are evaluation rows
    labelled: bool = True


def find_files(pattern: str, key: str) -> list[Path]:
    """The files that a file name, folder or glob stands for, with day_2 before day_10."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        # Spark and macOS leave _SUCCESS and .DS_Store beside the data.
        found = [
            file
            for file in path.rglob("*")
            if not any(part[0] in "._" for part in file.relative_to(path).parts)
        ]
    else:
        found = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))
    if not (files := [file for file in found if file.is_file()]):
        problem = "holds no files" if path.exists() else "does not exist"
        raise ShardwrightError(f"{key}: '{pattern}' {problem}")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def prepared(cache_dir: str | None, files: Sequence[Path], module: str, request: object) -> Path:
    """The folder that `module` fills for this request, made now unless the files were seen before.

    One rank does it while the others wait. The module runs in a child process, where it calls
    `serve`, so that the memory it takes is no part of the rank's.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardwright"
    cache = Path(cache_dir or home).expanduser()
    sources = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    key = hashlib.sha256(json.dumps([sources, module, request]).encode()).hexdigest()[:24]
    folder = cache / key
    if folder.exists():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{key}.lock"):
            for abandoned in cache.glob(f"{key}.partial*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            if not folder.exists():
                _build(folder, module, json.dumps([request, list(map(str, files))]))
    except OSError as error:
        raise _cannot_write(cache, error) from None
    return folder


def assets_of(folder: Path) -> tuple[Path, ...]:
    """The files of a prepared folder that are needed to read new data the same way."""
    return tuple(sorted(file for file in folder.iterdir() if file.suffix in (".json", ".arrow")))


def reuse_request(reuse: Reuse | None) -> dict[str, Any]:
    """For `prepared`. The assets' content is a part of it, since their folder may be reused."""
    if reuse is None:
        return {}
    digests = [file_digest(file) for file in assets_of(reuse.assets)]
    return {"assets": str(reuse.assets.resolve()), "digests": digests, "scoring": reuse.scoring}


def _build(folder: Path, module: str, order: str) -> None:
    partial = folder.with_suffix(f".partial-{os.getpid()}")
    partial.mkdir()
    try:
        command = [sys.executable, "-m", module, str(partial)]
        child = subprocess.run(command, input=order, capture_output=True, text=True)
        if child.returncode == _REFUSED:
            raise ShardwrightError(json.loads(child.stdout))
        if child.returncode < 0:
            raise ShardwrightError("preparing the data was killed, perhaps for lack of memory")
        if child.returncode:
            raise RuntimeError(f"preparing the data failed:\n{child.stderr}")
        digest = xxhash.xxh3_128()
        for file in sorted(partial.iterdir()):
            with file.open("rb") as content:
                while block := content.read(2**22):
                    digest.update(block)
        (partial / "digest").write_text(digest.hexdigest())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def serve(build: Callable[[Any, list[Path], Path], None]) -> None:
    """The child's side of `prepared`: calls `build(request, files, folder)`."""
    folder, (request, files) = Path(sys.argv[1]), json.load(sys.stdin)
    try:
        build(request, list(map(Path, files)), folder)
    except (ShardwrightError, OSError) as error:
        cause = _cannot_write(folder.parent, error) if isinstance(error, OSError) else error
        print(json.dumps(str(cause)))
        sys.exit(_REFUSED)


def _cannot_write(cache: Path, error: OSError) -> ShardwrightError:
    return ShardwrightError(f"data.cache_dir: cannot prepare data in {cache}: {error}")
