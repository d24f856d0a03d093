"""The sizes of a task's model and data. They are known without torch, so the dry run has them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from shardwright.conf.schema import Config
from shardwright.planner.constraints import Constraint
from shardwright.planner.specs.job import (
    DenseModel,
    Loading,
    TableSpec,
)
from shardwright.trainer.data.files import Reuse, assets_of


@dataclass(frozen=True)
class SpecRequest:
    """How a task's data is to be prepared, besides what the config says."""

    reuse: Reuse | None  # another run's vocabularies and scaling
    resumed_assets: Path | None  # of the run's last checkpoint, if it has one
    _: KW_ONLY
    quiet: bool  # say nothing of what the data holds
    with_notes: bool  # say the spec's `notes` too


@dataclass(frozen=True)
class TaskSpec:
    """The sizes of a model and its data."""

    tables: tuple[TableSpec, ...]
    dense: DenseModel
    train_rows: int
    eval_rows: int
    data_bytes: int
    _: KW_ONLY
    # Rows after the held-out ones. If the task has such a split, even an empty one, it alone picks
    # the best step, and the held-out rows are scored once, with that step's weights.
    validation_rows: int | None = None
    sample_name: str = "row"  # what `train_rows` counts
    library_bytes: int = 0  # what the task's libraries add to the runtime
    assets: tuple[Path, ...] = ()  # vocabularies and scaling, which a checkpoint keeps
    digest: str | None = None  # of prepared files, unless a checkpoint holds them
    warnings: tuple[str, ...] = ()  # about the data
    notes: tuple[str, ...] = ()  # on the data, for a run's log
    by_blocks: bool = False  # rows are read from disk, a block at a time
    weighted_ids: bool = False
    scored_row_bytes: int = 0  # that the metrics keep of each held-out row
    loading: Loading = field(default_factory=Loading)
    stated_by: str | None = None  # the class that gave `tables` and `dense`, unless traced
    # What a file of tables states for some of them, by name.
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    optimizers: Mapping[str, str] = field(default_factory=dict)
    precisions: Mapping[str, str] = field(default_factory=dict)

    def for_pass(self, samples: int, *, on_cpu: bool) -> Self:
        """For a rank with so many samples in a pass, among which work of a fixed size is shared."""
        return self


@runtime_checkable
class TakesTables(Protocol):
    """The `spec` module of a task whose models can be planned over the tables of planner.tables."""

    def spec_over_tables(self, config: Config, tables: Sequence[TableSpec]) -> TaskSpec:
        """The model's sizes, if it has one feature for each of these tables."""


def prepared_fields(folder: Path) -> dict[str, Any]:
    """The fields of a `TaskSpec` that come from a folder of prepared data."""
    return {"assets": assets_of(folder), "digest": (folder / "digest").read_text()}
