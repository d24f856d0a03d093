"""Pretraining and scoring BERT: masked tokens, and whether a second part follows the first."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.conf.schema import Config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.bert import hub
from shardwright.trainer.tasks.bert.model import build_bert, init_word_embeddings, load_weights
from shardwright.trainer.tasks.bert.spec import BertSpec
from shardwright.trainer.tasks.protocol import Part, Scores


class BertBatch(NamedTuple):
    tokens: Tensor  # [B, length]
    segments: Tensor  # [B, length]: 1 in the second part
    attended: Tensor | None  # [B, length]; None if there is no padding
    masked: Tensor  # [M] positions in the flattened tokens
    targets: Tensor  # [M] tokens that stood there
    unrelated: Tensor  # [B]: 1 where the second part does not follow the first


class BertTask:
    target_metric = "accuracy"
    higher_is_better = True

    def __init__(self, spec: BertSpec, comm: Communicator) -> None:
        self._spec = spec
        self._comm = comm

    def build_model(self) -> nn.Module:
        return build_bert(self._spec.architecture)

    def initialise(self, model: nn.Module) -> None:
        if self._spec.pretrained:
            load_weights(model, hub.model_file(self._spec.pretrained, "model.safetensors"))
        else:
            init_word_embeddings(model)

    def dense_blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule("bert.encoder.layer").children())

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        """Vectors are the biases and LayerNorm's parameters, which do not decay."""
        return [
            {"params": [p for p in parameters if p.dim() > 1]},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ]

    def batch(self, rows: Integers, epoch: int) -> BertBatch:
        text = self._spec.data.take(rows, epoch)
        tokens = text.tokens
        segments = text.segments
        if not len(rows):  # transformers fails on an empty batch, so it gets a row with no answers
            tokens = np.full((1, 1), self._spec.data.special["pad"])
            segments = np.zeros((1, 1), np.int64)
        attended = np.arange(tokens.shape[1]) < text.lengths[:, None]
        return BertBatch(
            tokens=torch.from_numpy(tokens),
            segments=torch.from_numpy(segments),
            attended=None if attended.all() else torch.from_numpy(attended),
            masked=torch.from_numpy(text.masked),
            targets=torch.from_numpy(text.targets),
            unrelated=torch.from_numpy(text.unrelated),
        )

    def batches(self, parts: Sequence[Part]) -> list[Any]:
        return [self.batch(rows, epoch) for rows, epoch, _ in parts]

    def prefetch(self, model: nn.Module, batch: Any) -> None:
        """BERT's tables are never cached."""

    def counts(self, batches: Sequence[BertBatch], samples: int) -> Sequence[float]:
        local_masked = sum(len(batch.targets) for batch in batches)
        return [int(self._comm.all_gather_ints([local_masked]).sum()), samples]

    def loss_sums(self, model: nn.Module, batch: BertBatch) -> Sequence[Tensor]:
        return [
            F.cross_entropy(logits, answers, reduction="sum")
            for logits, answers in _predictions(model, batch)
        ]

    def evaluate(self, model: nn.Module, batches: Iterable[BertBatch]) -> Scores:
        device = self._comm.device
        # For the masked tokens and for the next sentence: the loss, the hits and the count.
        sums = torch.zeros(2, 3, dtype=torch.float64, device=device)
        token_counts = torch.zeros(
            self._spec.data.vocabulary_size, dtype=torch.int64, device=device
        )
        for batch in batches:
            # Unlike bincount, this does not read the device for the size of its result.
            token_counts.index_add_(0, batch.targets, torch.ones_like(batch.targets))
            for task_sums, (logits, answers) in zip(sums, _predictions(model, batch), strict=True):
                task_sums[0] += F.cross_entropy(logits, answers, reduction="sum")
                task_sums[1] += (logits.argmax(1) == answers).sum()
                task_sums[2] += len(answers)
        token_sums, pair_sums = self._comm.all_reduce_(sums).tolist()
        loss, hits, tokens = token_sums
        pair_loss, pair_hits, rows = pair_sums
        frequencies = self._comm.all_reduce_(token_counts).double() / tokens
        return {
            "rows": int(rows),
            "loss": loss / tokens,
            "auc": None,
            "accuracy": hits / tokens,
            "unigram_entropy": float(torch.special.entr(frequencies).sum()),
            "next_sentence_loss": pair_loss / rows,
            "next_sentence_accuracy": pair_hits / rows,
        }


def _predictions(model: nn.Module, batch: BertBatch) -> list[tuple[Tensor, Tensor]]:
    """Logits and right answers: [M, vocabulary] and [M] of tokens, then [B, 2] and [B] of pairs."""
    token_logits, pair_logits = model(batch.tokens, batch.segments, batch.attended, batch.masked)
    return [
        (token_logits.float(), batch.targets),
        (pair_logits[: len(batch.unrelated)].float(), batch.unrelated),
    ]


def build_task(config: Config, spec: BertSpec, comm: Communicator) -> BertTask:
    return BertTask(spec, comm)
