"""Training a retrieval model, and ranking the catalogue with it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.transfer import upload
from shardwright.sharding.weights.logsumexp import logsumexp_of_logits
from shardwright.sharding.weights.parameter import TableParameter
from shardwright.trainer.data.interactions.files import read_ids
from shardwright.trainer.data.interactions.lists import Lists
from shardwright.trainer.data.interactions.log import Audience
from shardwright.trainer.metrics.top_k import CUTOFFS, TopKMetrics
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.protocol import Part, Recommendations, Scores, map_tensors
from shardwright.trainer.tasks.retrieval.batches import (
    NO_HISTORIES,
    NONE,
    RankingBatch,
    TrainingBatch,
    model_inputs,
)
from shardwright.trainer.tasks.retrieval.model import build_model
from shardwright.trainer.tasks.retrieval.samples import Histories, NegativePool
from shardwright.trainer.tasks.retrieval.sizes import MAX_K, QUERIES_AT_ONCE, RANKED_AT_ONCE
from shardwright.trainer.tasks.retrieval.spec import METRIC, RetrievalSpec
from shardwright.trainer.tasks.retrieval.tables import reads_user_ids
from shardwright.trainer.tasks.retrieval.top_k import Catalogue


class _Ranked(NamedTuple):
    """The best items for some members of an audience."""

    audience: Audience
    members: Integers  # [members]
    seen: Lists
    items: Integers  # [members, k], and -1 where none is left
    scores: NDArray[np.float32]  # [members, k], and NaN where the order is by popularity


class RetrievalTask:
    target_metric = METRIC
    higher_is_better = True

    def __init__(self, spec: RetrievalSpec, comm: Communicator, seed: int) -> None:
        self._spec = spec
        self._log = spec.log
        self._comm = comm
        self._inputs = partial(model_inputs, spec.log, spec.model)
        self._pool = (
            None if spec.negatives is None else NegativePool(spec.log, spec.negatives, seed)
        )

    def build_model(self, tables_device: str = "meta") -> nn.Module:
        self._model = build_model(self._spec.model, self._log.meta, tables_device)
        return self._model

    def initialise(self, model: nn.Module) -> None:
        """The collections have set their own first values."""

    def dense_blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(getattr(self._model.query, "blocks", []))

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [{"params": parameters}]

    def batch(self, rows: Integers, epoch: int) -> TrainingBatch | RankingBatch:
        """The batch of a step that has these rows alone, or that of evaluation rows."""
        is_training = rows[0] < self._spec.train_rows
        return self.batches([Part(rows, epoch, (lambda: rows) if is_training else None)])[0]

    def batches(self, parts: Sequence[Part]) -> list[TrainingBatch | RankingBatch]:
        return [
            self._training_batch(rows, epoch, step_rows) if step_rows else self._ranking_batch(rows)
            for rows, epoch, step_rows in parts
        ]

    def _training_batch(
        self, rows: Integers, epoch: int, step_rows: Callable[[], Integers]
    ) -> TrainingBatch:
        samples = self._spec.samples
        candidates = targets = samples.targets(rows)
        log_chances = None
        if self._pool:
            all_rows = step_rows()
            all_targets = samples.targets(all_rows)
            pool = self._pool.items(all_targets, epoch, int(all_rows[0]))
            candidates = np.concatenate([targets, pool])
            log_chances = torch.from_numpy(self._pool.log_chances(candidates, len(all_targets)))
        inputs = self._inputs(samples.histories(rows, epoch), candidates)
        return TrainingBatch(inputs, torch.from_numpy(targets), log_chances)

    def _ranking_batch(self, rows: Integers) -> RankingBatch:
        audience, members = self._members(rows)
        users = audience.users[members]
        items = self._log.items_before(users, audience.seen_parts).last(self._spec.model.history)
        # An unknown user has no history, so whatever is made of user 0 here is not used.
        with_id = (items.lengths > 0) & reads_user_ids(self._spec.model)
        histories = Histories(np.maximum(users, 0), with_id, items)
        return RankingBatch(self._inputs(histories, NONE), torch.from_numpy(rows))

    def _members(self, rows: Integers) -> tuple[Audience, Integers]:
        """The audience of these rows, which are all held out or all for validation."""
        spec = self._spec
        members = rows - spec.train_rows
        if len(rows) and members[0] >= spec.eval_rows:
            return spec.validation, members - spec.eval_rows
        return spec.audience, members

    def prefetch(self, model: nn.Module, batch: TrainingBatch) -> None:
        self._model.ids.prefetch(batch.inputs.ids)

    def counts(self, batches: Sequence[TrainingBatch], samples: int) -> Sequence[float]:
        local_targets = sum(len(batch.targets) for batch in batches)
        return [int(self._comm.all_gather_ints([local_targets]).sum())]

    def loss_sums(self, model: nn.Module, batch: TrainingBatch) -> Sequence[Tensor]:
        """Cross-entropy. A sampled softmax takes log Q from each logit (Yi et al., 2019)."""
        queries, candidates = model(batch.inputs)
        counts = [len(queries), len(candidates) - len(queries)]
        targets, pool = candidates.split(counts)
        target_logits = (queries * targets).sum(1)
        if batch.log_chances is None:
            sums = logsumexp_of_logits(queries, self._model.item_table)
        else:
            of_targets, of_pool = batch.log_chances.split(counts)
            target_logits = target_logits - of_targets
            sums = logsumexp_of_logits(queries, pool, -of_pool)
        return [(sums - target_logits).sum()]

    def evaluate(self, model: nn.Module, batches: Iterable[RankingBatch]) -> Scores:
        metrics = TopKMetrics()
        for audience, members, seen, items, _ in self._rank(model, batches, max(CUTOFFS)):
            wanted = audience.wanted(members)
            wanted = wanted.where((wanted.values < 0) | ~seen.holds(wanted.owners, wanted.values))
            hits = wanted.holds(np.arange(len(items))[:, None], items) & (items >= 0)
            metrics.update(hits, wanted.lengths)
        scores = metrics.compute(self._comm)
        if not scores["rows"]:
            raise ShardwrightError("no row can be scored: each user has had their items before")
        return scores | {"loss": None, "auc": None}

    def recommend(
        self, model: nn.Module, batches: Iterable[RankingBatch], k: int
    ) -> Iterator[Recommendations]:
        k = min(k, self._log.meta.items.count)
        if k > MAX_K:
            raise ShardwrightError(f"k must be at most {MAX_K:,}")
        for ranked in self._rank(model, batches, k):
            local = ranked.members, ranked.items.ravel(), ranked.scores.view(np.int32).ravel()
            members, items, bits = (
                np.concatenate(self._comm.all_gather_int_lists(a.astype(np.int64))) for a in local
            )
            if self._comm.rank:
                continue
            order = members.argsort()
            items = items.reshape(-1, k)[order]
            scores = bits.astype(np.int32).view(np.float32).reshape(-1, k)[order]
            found = items >= 0
            yield Recommendations(
                users=self._spec.audience.ids(members[order]),
                counts=found.sum(1).tolist(),
                items=read_ids(self._log.folder / "item_ids.arrow", items[found]),
                scores=scores[found].tolist(),
            )

    def _rank(self, model: nn.Module, batches: Iterable[RankingBatch], k: int) -> Iterator[_Ranked]:
        """A user with no history gets the most popular items. Collective."""
        device = self._comm.device

        def item_vectors(items: Integers) -> Tensor:
            inputs = map_tensors(partial(upload, device=device), self._inputs(NO_HISTORIES, items))
            vectors: Tensor = model(inputs).candidates
            return vectors

        catalogue = Catalogue(cast(TableParameter, self._model.item_table).table, item_vectors)
        popular = None
        for rows, queries in self._queries(
            model, batches, min(QUERIES_AT_ONCE, RANKED_AT_ONCE // k)
        ):
            audience, members = self._members(rows)
            seen = self._log.items_before(audience.users[members], audience.seen_parts)
            items, scores = (values.cpu().numpy() for values in catalogue.top(queries, seen, k))
            if (is_new := seen.lengths == 0).any():
                popular = self._log.most_popular(k) if popular is None else popular
                items[is_new] = np.pad(popular, (0, k - len(popular)), constant_values=-1)
                scores[is_new] = np.nan
            yield _Ranked(audience, members, seen, items, scores)

    def _queries(
        self, model: nn.Module, batches: Iterable[RankingBatch], enough: int
    ) -> Iterator[tuple[Integers, Tensor]]:
        """Rows and their queries, from as many batches as give all ranks together `enough`."""
        rows: list[Tensor] = []
        queries: list[Tensor] = []
        for batch in batches:
            rows.append(batch.rows)
            queries.append(model(batch.inputs).queries)
            if self._comm.all_gather_ints([sum(map(len, rows))]).sum() >= enough:
                yield torch.cat(rows).cpu().numpy(), torch.cat(queries)
                rows, queries = [], []
        if rows:
            yield torch.cat(rows).cpu().numpy(), torch.cat(queries)


def build_task(config: Config, spec: RetrievalSpec, comm: Communicator) -> RetrievalTask:
    return RetrievalTask(spec, comm, config.seed)
