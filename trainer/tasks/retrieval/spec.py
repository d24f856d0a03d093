"""The data and the sizes of a retrieval model, without torch."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from shardwright.conf.data_schema import InteractionData
from shardwright.conf.model_schema import RetrievalModel, SasRecModel, TwoTowerModel
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError, counted
from shardwright.planner.specs.job import DenseModel
from shardwright.trainer.data.click.rules import LATEST
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.interactions.files import TRAINING, read_meta
from shardwright.trainer.data.interactions.log import Audience, InteractionLog
from shardwright.trainer.data.interactions.opening import prepare_input, prepare_log
from shardwright.trainer.runtime.first_rank import is_first_rank
from shardwright.trainer.tasks.retrieval import sizes
from shardwright.trainer.tasks.retrieval.samples import Samples, chances_to_miss, samples_for
from shardwright.trainer.tasks.spec import SpecRequest, TaskSpec

DATA = (InteractionData,)
WRITTEN_BY = "recommend"
METRIC = "ndcg@20"

# Under `model.negatives=auto`, a full softmax makes at most so many logits in an epoch.
_MOST_LOGITS = 2.5e9
_AUTO_NEGATIVES = 1024
_COUNTED_ITEMS = 2**16  # an even sample of the items, from which a pool's size is estimated


@dataclass(frozen=True)
class RetrievalSpec(TaskSpec):
    """The task's rows are the samples, the audience, and then the users of validation."""

    log: InteractionLog
    model: RetrievalModel
    samples: Samples
    negatives: int | None  # that a step draws from the catalogue; None for a full softmax
    pool: float  # the items that a step's sampled softmax is expected to have
    audience: Audience
    validation: Audience

    def for_pass(self, samples: int, *, on_cpu: bool) -> Self:
        load = sizes.Load(
            self.samples.history, self.samples.targets_per_sample, self.pool, self.pool / samples
        )
        dense = sizes.dense_model(self.model, self.log.meta, load)
        ranking = sizes.ranking_bytes(self.model.dim, on_cpu=on_cpu) / samples
        holes = sizes.RAGGED_BYTES / samples if isinstance(self.model, SasRecModel) else 0
        return replace(
            self,
            tables=sizes.table_specs(self.model, self.log.meta, load),
            dense=replace(
                dense,
                activation_bytes=max(dense.activation_bytes, ranking) + holes,
                live_bytes=max(dense.live_bytes, ranking),
            ),
        )


def load_spec(config: Config, request: SpecRequest) -> RetrievalSpec:
    data = config.data
    model = config.model
    assert isinstance(data, InteractionData) and isinstance(model, RetrievalModel)
    reuse = request.reuse
    is_saved_run = reuse is not None and (reuse.scoring or reuse.held_out)
    if reuse and is_saved_run:
        log = InteractionLog(reuse.assets)
        audience = _audience_to_score(log, data, reuse)
    else:
        log = _open_log(data, request, sequential=isinstance(model, SasRecModel))
        audience = log.held_out_audience()
    samples = samples_for(log, model, config.seed)
    if not samples.count:
        raise ShardwrightError(
            "model=sasrec learns which item follows which, and no user has two training rows"
        )
    negatives = _negatives(model, log, samples)
    targets = min(config.train.batch_size, samples.count) * samples.targets_per_sample
    validation = log.validation_audience()
    warnings = () if is_saved_run else _warnings(config, log, len(validation))
    warnings += _without_history(log, audience)
    notes = () if is_saved_run else tuple(log.notes.notes)
    if not request.quiet and is_first_rank():
        for line in (*(notes if request.with_notes else ()), *(f"warning: {w}" for w in warnings)):
            print(line, file=sys.stderr)
    spec = RetrievalSpec(
        tables=(),
        dense=DenseModel(),
        train_rows=samples.count,
        sample_name="sequence" if isinstance(model, SasRecModel) else "row",
        eval_rows=len(audience),
        validation_rows=len(validation),
        data_bytes=log.resident_bytes + samples.resident_bytes + audience.bytes,
        assets=tuple(
            sorted(f for f in log.folder.iterdir() if f.suffix in (".json", ".arrow", ".bin"))
        ),
        digest=None if is_saved_run else (log.folder / "digest").read_text(),
        warnings=warnings,
        notes=notes,
        log=log,
        model=model,
        samples=samples,
        negatives=negatives,
        pool=0 if negatives is None else _expected_pool(log, targets, negatives),
        audience=audience,
        validation=validation,
    )
    return spec.for_pass(config.train.batch_size, on_cpu=True)


def _open_log(data: InteractionData, request: SpecRequest, *, sequential: bool) -> InteractionLog:
    """A run keeps the rules for ids that it began with, or that its first weights came with."""
    earlier = request.reuse.assets if request.reuse else request.resumed_assets
    is_of_a_log = earlier is not None and (earlier / "events.bin").exists()
    rules = read_meta(earlier).rules if earlier and is_of_a_log else LATEST
    log = InteractionLog(prepare_log(data, rules, sequential=sequential))
    if request.reuse:
        _check_same_entities(log, request.reuse.assets)
    return log


def _check_same_entities(log: InteractionLog, assets: Path) -> None:
    source = InteractionLog(assets)
    for name, now, before in (
        ("users", log.users, source.users),
        ("items", log.items, source.items),
    ):
        if now.side != before.side or not np.array_equal(now.keys, before.keys):
            raise ShardwrightError(
                f"the earlier run has other {name}, or other features of them, so its rows would "
                "mean nothing here. A retrieval model's tables do not grow: train it anew."
            )


def _audience_to_score(log: InteractionLog, data: InteractionData, reuse: Reuse) -> Audience:
    if reuse.scoring:
        return log.audience_in(prepare_input(data, log.meta.rules, with_items=reuse.labelled))
    return log.held_out_audience() if reuse.labelled else log.whole_audience()


def _negatives(model: RetrievalModel, log: InteractionLog, samples: Samples) -> int | None:
    assert isinstance(model, TwoTowerModel | SasRecModel)
    if isinstance(model.negatives, int):
        return model.negatives
    logits = samples.count * samples.targets_per_sample * log.meta.items.count
    return None if model.negatives == "all" or logits <= _MOST_LOGITS else _AUTO_NEGATIVES


def _expected_pool(log: InteractionLog, targets: float, negatives: int) -> float:
    """Items are in the order of their hashes, so the first are a fair sample."""
    items = log.meta.items.count
    missed = chances_to_miss(log, np.arange(min(items, _COUNTED_ITEMS)), targets, negatives)
    return float(items * (1 - missed).mean())


def _without_history(log: InteractionLog, audience: Audience) -> tuple[str, ...]:
    users = audience.users
    is_new = (users < 0) | (log.starts(audience.seen_parts)[users] == log.starts(TRAINING)[users])
    if not is_new.any():
        return ()
    return (
        f"{is_new.sum():,} of {counted(len(users), 'user')} to rank for have no history in the "
        "log, and get the most popular items",
    )


def _warnings(config: Config, log: InteractionLog, validation_rows: int) -> tuple[str, ...]:
    assert isinstance(config.data, InteractionData)
    warnings = list(log.notes.warnings)
    if isinstance(config.model, SasRecModel) and not config.data.time:
        warnings.append("there is no data.time, so a user's items are in the order of the files")
    if config.data.eval_fraction and not config.data.time:
        warnings.append("there is no data.time, so data.eval_fraction takes the files' last rows")
    if config.data.validation_users and not validation_rows:
        warnings.append(
            "nothing stops early: validation needs a user with three rows, the last of a new item"
        )
    if validation_rows and not config.checkpoint.keep:
        warnings.append("under checkpoint.keep=0 the last weights are scored, not the best")
    return tuple(warnings)
