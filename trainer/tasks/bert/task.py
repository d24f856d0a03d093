"""Pretraining and scoring BERT: masked tokens, and whether a second part follows the first."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.randomness import Integers
from shardwright.trainer.tasks.bert import hub
from shardwright.trainer.tasks.bert.model import build_bert, draw_words, load_weights
from shardwright.trainer.tasks.bert.spec import BertSpec
from shardwright.trainer.tasks.protocol import Scores


class BertBatch(NamedTuple):
    tokens: Tensor
    segments: Tensor
    attended: Tensor | None  # None if there is no padding
    masked: Tensor
    targets: Tensor
    unrelated: Tensor


class BertTask:
    target_metric = "accuracy"

    def __init__(self, spec: BertSpec, comm: Communicator) -> None:
        self._spec, self._comm = spec, comm

    def build_model(self) -> nn.Module:
        return build_bert(self._spec.architecture)

    def initialise(self, model: nn.Module) -> None:
        if self._spec.pretrained:
            load_weights(model, hub.model_file(self._spec.pretrained, "model.safetensors"))
        else:
            draw_words(model)

    def parameter_groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        """Vectors are the biases and LayerNorm's parameters, which do not decay."""
        return [
            {"params": [p for p in parameters if p.dim() > 1]},
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
        ]

    def batch(self, rows: Integers, epoch: int) -> BertBatch:
        tokens, segments, lengths, *answers = self._spec.data.take(rows, epoch)
        if not len(rows):  # transformers fails on an empty batch, so it gets a row with no answers
            tokens, segments = (
                np.full((1, 1), self._spec.data.special["pad"]),
                np.zeros((1, 1), np.int64),
            )
        attended = np.arange(tokens.shape[1]) < lengths[:, None]
        tensors = [
            torch.from_numpy(a).to(self._comm.device)
            for a in (tokens, segments, attended, *answers)
        ]
        return BertBatch(
            tensors[0], tensors[1], None if attended.all() else tensors[2], *tensors[3:]
        )

    def batches(self, parts: Sequence[tuple[Integers, int]]) -> list[Any]:
        return [self.batch(*part) for part in parts]

    def prefetch(self, model: nn.Module, batch: Any) -> None:
        """Its tables are never on disk."""

    def counts(self, batches: Sequence[BertBatch], samples: int) -> Sequence[float]:
        own = torch.tensor([sum(len(batch.targets) for batch in batches)], device=self._comm.device)
        return [int(self._comm.all_reduce_(own)), samples]

    def loss_sums(self, model: nn.Module, batch: BertBatch) -> Sequence[Tensor]:
        return [F.cross_entropy(*pair, reduction="sum") for pair in _predictions(model, batch)]

    def evaluate(self, model: nn.Module, batches: Iterable[BertBatch]) -> Scores:
        device = self._comm.device
        sums = torch.zeros(2, 3, dtype=torch.float64, device=device)  # a task's loss, hits, count
        seen = torch.zeros(self._spec.data.vocabulary_size, dtype=torch.int64, device=device)
        for batch in batches:
            seen += torch.bincount(batch.targets, minlength=len(seen))
            for own, (logits, answers) in zip(sums, _predictions(model, batch), strict=True):
                own[0] += F.cross_entropy(logits, answers, reduction="sum")
                own[1] += (logits.argmax(1) == answers).sum()
                own[2] += len(answers)
        (loss, hits, tokens), (pair_loss, pair_hits, rows) = self._comm.all_reduce_(sums).tolist()
        return {
            "rows": int(rows),
            "loss": loss / tokens,
            "auc": None,
            "accuracy": hits / tokens,
            "unigram_entropy": float(
                torch.special.entr(self._comm.all_reduce_(seen).double() / tokens).sum()
            ),
            "next_sentence_loss": pair_loss / rows,
            "next_sentence_accuracy": pair_hits / rows,
        }


def _predictions(model: nn.Module, batch: BertBatch) -> list[tuple[Tensor, Tensor]]:
    """For each of the two tasks, the logits and the right answers."""
    words, pairs = model(batch.tokens, batch.segments, batch.attended, batch.masked)
    return [
        (words.float(), batch.targets),
        (pairs[: len(batch.unrelated)].float(), batch.unrelated),
    ]
