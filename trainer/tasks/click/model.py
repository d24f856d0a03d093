"""The built-in click models. They are built and called just as a user's own are.

Their keys are explained in conf/model/, and `model_sizes` states their sizes without torch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from shardwright.sharding.modules.collection import EmbeddingBagCollection
from shardwright.trainer.data.click.rows import Label
from shardwright.trainer.models.cross import CrossInteraction
from shardwright.trainer.models.interaction import DotInteraction
from shardwright.trainer.models.mlp import Mlp
from shardwright.trainer.tasks.click.calling import ModelBatch
from shardwright.trainer.tasks.click.features import ModelFeatures, feature_dims, linear_tables


class _ClickModel(nn.Module):
    """The tables, the bottom MLP over the numeric inputs, and the linear term.

    A subclass adds the layers from the vectors to the outputs. Seeds depend on the order in which
    layers are made, so it calls `_add_bottom` itself.
    """

    def __init__(
        self,
        features: ModelFeatures,
        *,
        dim: int,
        dims: Mapping[str, int],
        bottom: Sequence[int],
        pooling: Literal["sum", "mean"],
        init_std: float,
        linear: bool,
    ) -> None:
        super().__init__()
        tables = features.tables(dim, dims=dims, pooling=pooling, init_std=init_std)
        self._dim = dim
        self._dims = feature_dims(tables)
        self._bottom_widths = [max(1, features.numeric), *bottom, dim]
        self._labels = features.labels
        self._has_linear_term = linear
        if linear:  # in the same collection, so that a step still has one exchange
            tables += linear_tables(tables, len(features.labels))
        self.embeddings = EmbeddingBagCollection(tables)
        self.numeric_weights = None
        if linear and features.numeric:
            self.numeric_weights = nn.Parameter(torch.zeros(len(self._labels), features.numeric))

    def _add_bottom(self) -> None:
        self.bottom = Mlp(self._bottom_widths)
        # Products of two fresh embeddings are near 0. Products with a bottom vector that is not
        # give each id a direct effect from the first step, which matters on small data.
        nn.init.constant_(self.bottom[-1].get_parameter("bias"), 2 / math.sqrt(self._dim))

    def forward(self, batch: ModelBatch) -> Tensor:
        """Returns [B, labels]."""
        # The vectors travel while the bottom MLP runs, and their gradients during its backward.
        lookup = self.embeddings.start(batch.ids)
        numeric = batch.numeric
        if not numeric.shape[1]:  # the bottom MLP then learns one vector for all samples
            numeric = torch.ones(numeric.shape[0], 1, device=numeric.device)
        dense = self.bottom(numeric.to(cast(nn.Linear, self.bottom[0]).weight.dtype))
        pooled = lookup.wait()
        if not self._has_linear_term:
            return self._outputs(dense, pooled)
        count = len(self._dims)
        labels = len(self._labels)
        pooled, first_order = pooled.split([sum(self._dims), count * labels], 1)
        linear_term: Tensor = first_order.float().unflatten(1, (count, labels)).sum(1)
        if self.numeric_weights is not None:
            linear_term = linear_term + nn.functional.linear(numeric, self.numeric_weights)
        return self._outputs(dense, pooled) + linear_term

    def _outputs(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """From [B, dim] and the features' [B, sum of their dims] to [B, labels]."""
        raise NotImplementedError


class Dlrm(_ClickModel):
    """An MLP over the dot products of all pairs of vectors (Naumov et al., 2019)."""

    def __init__(self, features: ModelFeatures, *, top: Sequence[int], **common: Any) -> None:
        super().__init__(features, **common)
        count = len(self._dims)
        widths = [self._dim + count * (count + 1) // 2, *top]
        self._add_bottom()
        self.projection = _Projection(self._dims, self._dim)
        self.interaction = DotInteraction()
        self.top = Mlp(widths)
        self.output = _output_layer(widths[-1], self._labels)

    def _outputs(self, dense: Tensor, pooled: Tensor) -> Tensor:
        outputs: Tensor = self.output(self.top(self.interaction(dense, self.projection(pooled))))
        return outputs


class Dcnv2(_ClickModel):
    """An MLP over a cross network (Wang et al., 2021)."""

    def __init__(
        self,
        features: ModelFeatures,
        *,
        top: Sequence[int],
        cross_layers: int,
        cross_rank: int,
        **common: Any,
    ) -> None:
        super().__init__(features, **common)
        widths = [self._dim + sum(self._dims), *top]
        cross = CrossInteraction(widths[0], cross_layers, cross_rank)
        self._add_bottom()
        self.interaction = cross
        self.top = Mlp(widths)
        self.output = _output_layer(widths[-1], self._labels)

    def _outputs(self, dense: Tensor, pooled: Tensor) -> Tensor:
        outputs: Tensor = self.output(self.top(self.interaction(dense, pooled)))
        return outputs


class DeepFm(_ClickModel):
    """An MLP over the vectors, plus a factorisation machine on them (Guo et al., 2017).

    The machine sums the products of all pairs. Each label weighs their `dim` terms, from 1.
    """

    def __init__(self, features: ModelFeatures, *, top: Sequence[int], **common: Any) -> None:
        super().__init__(features, **common)
        widths = [self._dim + sum(self._dims), *top]
        self._add_bottom()
        self.projection = _Projection(self._dims, self._dim)
        self.top = Mlp(widths)
        self.output = _output_layer(widths[-1], self._labels)
        self.pair_weights = nn.Parameter(torch.ones(len(self._labels), self._dim))

    def _outputs(self, dense: Tensor, pooled: Tensor) -> Tensor:
        # In fp32, since the difference of two squares cancels most of their digits.
        vectors = self.projection(pooled).float().unflatten(1, (len(self._dims), self._dim))
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)) / 2
        deep: Tensor = self.output(self.top(_side_by_side(dense, pooled)))
        return deep + nn.functional.linear(pairs, self.pair_weights)


class SharedBottom(_ClickModel):
    """One MLP over the vectors for all labels, and then a tower for each."""

    def __init__(
        self, features: ModelFeatures, *, shared: Sequence[int], top: Sequence[int], **common: Any
    ) -> None:
        super().__init__(features, **common)
        self._add_bottom()
        self.shared = Mlp([self._dim + sum(self._dims), *shared])
        self.towers = nn.ModuleList(_Tower([shared[-1], *top], label) for label in self._labels)

    def _outputs(self, dense: Tensor, pooled: Tensor) -> Tensor:
        hidden = self.shared(_side_by_side(dense, pooled))
        return torch.cat([tower(hidden) for tower in self.towers], 1)


class Mmoe(_ClickModel):
    """Several MLPs over the vectors, which each label's gate mixes for it (Ma et al., 2018)."""

    def __init__(
        self,
        features: ModelFeatures,
        *,
        experts: int,
        shared: Sequence[int],
        top: Sequence[int],
        **common: Any,
    ) -> None:
        super().__init__(features, **common)
        width = self._dim + sum(self._dims)
        self._add_bottom()
        self.experts = nn.ModuleList(Mlp([width, *shared]) for _ in range(experts))
        self.gates = nn.Linear(width, len(self._labels) * experts)
        self.towers = nn.ModuleList(_Tower([shared[-1], *top], label) for label in self._labels)

    def _outputs(self, dense: Tensor, pooled: Tensor) -> Tensor:
        vectors = _side_by_side(dense, pooled)
        opinions = torch.stack([expert(vectors) for expert in self.experts], 1)  # [B, experts, h]
        gates = self.gates(vectors).unflatten(1, (len(self.towers), len(self.experts)))
        mixtures = torch.bmm(gates.softmax(2), opinions).unbind(1)  # [B, h] for each label
        outputs = [tower(mixture) for tower, mixture in zip(self.towers, mixtures, strict=True)]
        return torch.cat(outputs, 1)


class _Tower(nn.Module):
    """From [B, widths[0]] to one label's [B, 1]."""

    def __init__(self, widths: Sequence[int], label: Label) -> None:
        super().__init__()
        self.hidden = Mlp(widths)
        self.output = _output_layer(widths[-1], [label])

    def forward(self, values: Tensor) -> Tensor:
        output: Tensor = self.output(self.hidden(values))
        return output


class _Projection(nn.Module):
    """From [B, sum(dims)] to [B, len(dims) * dim]. A vector that is `dim` wide stays as it is."""

    def __init__(self, dims: Sequence[int], dim: int) -> None:
        super().__init__()
        self._dims = list(dims)
        self._needed = any(width != dim for width in dims)
        self.layers = nn.ModuleList()
        if self._needed:
            self.layers.extend(
                nn.Identity() if width == dim else nn.Linear(width, dim, bias=False)
                for width in dims
            )

    def forward(self, pooled: Tensor) -> Tensor:
        if not self._needed:
            return pooled
        vectors = pooled.split(self._dims, 1)
        projected = [layer(vector) for layer, vector in zip(self.layers, vectors, strict=True)]
        return torch.cat([vector.float() for vector in projected], 1)


def _side_by_side(dense: Tensor, pooled: Tensor) -> Tensor:
    return torch.cat([dense, pooled.to(dense.dtype)], 1)


def _output_layer(width: int, labels: Sequence[Label]) -> nn.Linear:
    """It starts at each label's mean, so that the first steps are not spent on finding that."""
    layer = nn.Linear(width, len(labels))
    with torch.no_grad():
        for index, label in enumerate(labels):
            rate = min(max(label.mean, 1e-4), 1 - 1e-4)
            layer.bias[index] = math.log(rate / (1 - rate)) if label.kind == "binary" else 0
    return layer
