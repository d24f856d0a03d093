"""What a task's `export` is given, and what else its module may offer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.trainer.tasks.spec import TaskSpec


@dataclass(frozen=True)
class ExportRequest:
    config: Config  # the run's, with the command's `export` section
    checkpoint: Path
    folder: Path  # to fill
    location: str  # the path or URL at which the files will then be
    load_rows: Callable[[], TaskSpec]  # whose evaluation rows the export may be tried on

    def refuse_small_exports(self) -> None:
        settings = self.config.export
        if settings.since or settings.precision not in (None, "fp32"):
            key = "since" if settings.since else "precision"
            raise ShardwrightError(
                f"export.{key} is for click models, not model={self.config.model.name}"
            )


@runtime_checkable
class WritesDeltas(Protocol):
    """The `export` module of a task that takes export.since."""

    def has_delta(self, config: Config, checkpoint: Path, location: str) -> bool:
        """Whether `location` holds the very delta that this export would write there."""
