"""The sizes of the models in `model`, under the same names, for a dry run without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

from shardwright.planner.cost.fsdp import linear_shapes
from shardwright.planner.specs.job import DenseModel, Shape
from shardwright.trainer.tasks.click.features import (
    ModelFeatures,
    ModelSizes,
    feature_dims,
    linear_tables,
)


class _ClickModel(ModelSizes):
    """The parts that all the models have. A subclass adds its layers, in the order of forward.

    Activations are counted in fp32 values of one sample. A value that is computed in
    `train.precision` counts as `narrow` of one.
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
        tables = features.tables(dim, dims=dims, pooling=pooling, init_std=init_std)
        self._dim = dim
        self._dims = feature_dims(tables)
        self._pooled = sum(self._dims)
        self._vectors = dim + self._pooled  # a sample's, side by side
        self._labels = len(features.labels)
        self._bottom = [max(1, features.numeric), *bottom, dim]
        self._blocks: list[tuple[Shape, ...]] = []  # as `dense_blocks` finds them
        self._root: list[Shape] = []
        self._widest = 0
        self._mlp_flops = 0
        self._linear_values = 0
        if linear:
            tables += linear_tables(tables, self._labels)
            self._linear_values = len(self._dims) * self._labels
        super().__init__(tables, parameters=0, activation_bytes=0)
        self._add_mlp(self._bottom)
        if linear and features.numeric:
            self._root += self._counted([(features.numeric, self._labels)], bias=False)
        if linear:  # the vectors, and later their gradient, are copied out of the lookup's output
            self.activation_bytes += 4 * self._pooled

    def _counted(self, layers: Sequence[tuple[int, int]], *, bias: bool = True) -> list[Shape]:
        """Count linear layers, each an input and an output width. Returns their parameters."""
        shapes = list(linear_shapes(layers)) if bias else [(out, inp) for inp, out in layers]
        self.parameters += sum(rows * columns for rows, columns in shapes)
        self.flops += 6 * sum(inputs * outputs for inputs, outputs in layers)
        return shapes

    def _add_values(self, *widths: int) -> None:
        self.activation_bytes += 4 * sum(widths)
        self._widest = max(self._widest, *widths)

    def _add_block(self, layers: Sequence[tuple[int, int]], *, bias: bool = True) -> None:
        if layers:
            self._blocks.append(tuple(self._counted(layers, bias=bias)))

    def _add_mlp_block(self, widths: Sequence[int]) -> None:
        self._add_block(list(pairwise(widths)))
        self._mlp_flops += 6 * sum(inputs * outputs for inputs, outputs in pairwise(widths))

    def _add_mlp(self, widths: Sequence[int]) -> None:
        self._add_mlp_block(widths)
        self._add_values(*widths)

    def _add_top(self, widths: Sequence[int]) -> None:
        """An MLP, and then the output layer."""
        self._top = [*widths, self._labels]
        self._add_mlp(widths)
        self._root += self._counted([(widths[-1], self._labels)])
        self._add_values(self._labels)

    def _add_projection(self) -> None:
        self._projected = 0
        for width in self._dims:
            if width != self._dim:
                self._add_block([(width, self._dim)], bias=False)
                self._projected = len(self._dims) * self._dim
        self.activation_bytes += 4 * self._projected

    def _add_towers(self, widths: Sequence[int]) -> None:
        self._tower = [*widths, 1]
        for _ in range(self._labels):
            self._add_mlp_block(self._tower)
            self._add_values(*self._tower[1:])

    def _live_values(self, narrow: float) -> float:
        """The most that is alive at once, besides the bottom MLP's values."""
        raise NotImplementedError

    def dense_model(self, precision: str) -> DenseModel:
        narrow = 1 if precision == "fp32" else 0.5
        waiting = narrow * sum(self._bottom)
        live = self._live_values(narrow)
        if self._linear_values:  # the two parts' gradients are joined into one for the lookup
            live = max(live + self._linear_values, 2 * (self._pooled + self._linear_values))
        return replace(
            super().dense_model(precision),
            activation_bytes=self.activation_bytes + 8 * self._widest,  # two gradients at a time
            overlapped_flops=6
            * sum(inputs * outputs for inputs, outputs in pairwise(self._bottom)),
            mlp_flops=self._mlp_flops,
            live_bytes=4 * (waiting + live),
            waiting_bytes=4 * (waiting + 2 * narrow * self._dim),  # and its output's gradients
            blocks=tuple(self._blocks),
            root=tuple(self._root),
        )


def _backward_values(widths: Sequence[int]) -> int:
    """Backward through a layer holds its input, and the gradients of its input and its output."""
    return max(
        sum(widths[: layer + 1]) + outputs + max(2 * outputs, inputs)
        for layer, (inputs, outputs) in enumerate(pairwise(widths))
    )


class Dlrm(_ClickModel):
    def __init__(self, features: ModelFeatures, *, top: Sequence[int], **common: Any) -> None:
        super().__init__(features, **common)
        self._count = len(self._dims) + 1
        self._add_projection()
        self._add_top([self._dim + self._count * (self._count - 1) // 2, *top])
        self.flops += 4 * self._count**2 * self._dim

    def _live_values(self, narrow: float) -> float:
        top = self._top
        vectors = self._count * self._dim
        products = self._count**2 + max(vectors - self._dim + 2 * top[0], 2 * vectors + top[0])
        saved = vectors + (self._pooled if self._projected else 0)  # the products are in fp32
        forward = vectors - self._dim + narrow * sum(top)
        projection = 2 * self._pooled if self._projected else 0
        return saved + max(forward, narrow * _backward_values(top), products, projection)


class Dcnv2(_ClickModel):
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
        for _ in range(cross_layers):
            self._add_block([(self._vectors, cross_rank)], bias=False)
            self._add_block([(cross_rank, self._vectors)])
        self._cross_values = cross_layers * (2 * self._vectors + cross_rank)
        self.activation_bytes += 4 * self._cross_values
        self._add_top([self._vectors, *top])

    def _live_values(self, narrow: float) -> float:
        cross = 4 * self._vectors  # the gradients of a layer's output and of its factors
        forward = self._pooled + narrow * sum(self._top)
        backward = narrow * max(_backward_values(self._top), cross)
        return narrow * self._cross_values + max(forward, backward)


class DeepFm(_ClickModel):
    def __init__(self, features: ModelFeatures, *, top: Sequence[int], **common: Any) -> None:
        super().__init__(features, **common)
        self._add_projection()
        self._add_top([self._vectors, *top])
        self._root += self._counted([(self._dim, self._labels)], bias=False)
        self._factors = len(self._dims) * self._dim
        self.activation_bytes += 4 * 2 * self._factors  # the terms of the squares' gradient

    def _live_values(self, narrow: float) -> float:
        machine = self._vectors + 3 * self._factors + self._dim
        saved = self._pooled + self._projected + 2 * self._dim  # with their sum, and the pairs
        return saved + max(narrow * _backward_values(self._top), machine)


class SharedBottom(_ClickModel):
    def __init__(
        self, features: ModelFeatures, *, shared: Sequence[int], top: Sequence[int], **common: Any
    ) -> None:
        super().__init__(features, **common)
        self._shared = [self._vectors, *shared]
        self._add_mlp(self._shared)
        self._add_towers([shared[-1], *top])

    def _live_values(self, narrow: float) -> float:
        other_towers = (self._labels - 1) * sum(self._tower[1:])
        towers = sum(self._shared[:-1]) + other_towers + _backward_values(self._tower)
        forward = self._pooled + narrow * (sum(self._shared) + self._labels * sum(self._tower[1:]))
        return max(forward, narrow * max(towers, _backward_values(self._shared)))


class Mmoe(_ClickModel):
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
        self._add_values(self._vectors)
        for _ in range(experts):
            self._add_mlp_block([self._vectors, *shared])
            self._add_values(*shared)
        gates = self._labels * experts
        self._root += self._counted([(self._vectors, gates)])
        self._opinions = experts * shared[-1]  # the experts' outputs, stacked
        mixtures = self._labels * shared[-1]
        self._add_values(gates, self._opinions, mixtures)
        self.flops += 6 * gates * shared[-1]
        self._add_towers([shared[-1], *top])
        self._experts_values = self._vectors + experts * sum(shared) + gates + self._opinions
        self._towers_values = mixtures + self._labels * sum(self._tower[1:])

    def _live_values(self, narrow: float) -> float:
        forward = self._pooled + narrow * self._towers_values
        towers = self._towers_values + 2 * max(self._tower)
        mixing = self._opinions + self._labels * self._tower[0]
        experts = 3 * self._vectors  # the gradients of two readers of the vectors, and their sum
        return narrow * self._experts_values + max(forward, narrow * max(towers, mixing, experts))
