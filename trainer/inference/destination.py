"""Where the commands on a finished run read from, and write to."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint


def run_folder(config: Config) -> Path:
    """The run's folder, also where run_dir names one of its checkpoints or RUN/best."""
    if config.run_dir is None:
        raise ShardwrightError("run_dir is needed: add run_dir=FOLDER")
    path = Path(config.run_dir).expanduser()
    if path.parent.name == "checkpoints":
        return path.parents[1]
    return path.parent if path.name == "best" and not path.exists() else path


def source_checkpoint(config: Config) -> Path:
    run_folder(config)  # raises if run_dir is not set
    return find_checkpoint(str(config.run_dir), "run_dir")


@contextmanager
def destination(config: Config, default: str) -> Iterator[tuple[Path, Path]]:
    """A path to write a file or folder at, and the name that it gets once it is whole."""
    final = Path(config.to).expanduser() if config.to else run_folder(config) / default
    partial = final.absolute().with_name(f".{final.name}.partial")
    if final.is_dir() and any(final.iterdir()):
        raise ShardwrightError(f"{final} exists already: remove it, or give to=PATH")
    if config.input and final.resolve() == Path(config.input).expanduser().resolve():
        raise ShardwrightError(f"to: {final} is the input, and would be overwritten")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        yield partial, final
        partial.replace(final)
    except OSError as error:
        raise ShardwrightError(f"cannot write {final}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        partial.unlink(missing_ok=True)
