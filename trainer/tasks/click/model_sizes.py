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
    `train.precision` counts as `narrow` of one. `_buffers` has the width of every tensor that a
    pass allocates, forward and backward, and `_scratch` that of each MLP layer's output.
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
        self._buffers: list[int] = []
        self._scratch: list[int] = []
        self._sparse_flops = 0
        self._pairs = 0
        self._linear_values = 0
        if linear:
            tables += linear_tables(tables, self._labels)
            self._linear_values = len(self._dims) * self._labels
        super().__init__(tables, parameters=0, activation_bytes=0)
        self._add_mlp(self._bottom)
        if linear and features.numeric:
            self._root += self._counted([(features.numeric, self._labels)], bias=False)
        if linear:  # the gradients of the vectors and of the linear term are joined
            self._buffers.append(self._pooled + self._linear_values)

    def _counted(self, layers: Sequence[tuple[int, int]], *, bias: bool = True) -> list[Shape]:
        """Count linear layers, each an input and an output width. Returns their parameters."""
        shapes = list(linear_shapes(layers)) if bias else [(out, inp) for inp, out in layers]
        self.parameters += sum(rows * columns for rows, columns in shapes)
        self.flops += 6 * sum(inputs * outputs for inputs, outputs in layers)
        return shapes

    def _add_block(self, layers: Sequence[tuple[int, int]], *, bias: bool = True) -> None:
        if layers:
            self._blocks.append(tuple(self._counted(layers, bias=bias)))

    def _add_mlp(self, widths: Sequence[int]) -> None:
        self._add_block(list(pairwise(widths)))
        self._add_mlp_work(widths)

    def _add_mlp_work(self, widths: Sequence[int]) -> None:
        """Only the forward pass of the first layer has no zeros from a ReLU to skip."""
        layers = list(pairwise(widths))
        if not layers:
            return
        self._sparse_flops += 6 * sum(inputs * outputs for inputs, outputs in layers)
        self._sparse_flops -= 2 * widths[0] * widths[1]
        self._buffers += [*widths[1:], widths[0], widths[-1]]  # with the gradients of both ends
        self._scratch += widths[1:]

    def _add_top(self, widths: Sequence[int]) -> None:
        """An MLP, and then the output layer."""
        self._top = [*widths, self._labels]
        self._add_mlp(widths)
        self._root += self._counted([(widths[-1], self._labels)])

    def _add_projection(self) -> None:
        self._projected = 0
        for width in self._dims:
            if width != self._dim:
                self._add_block([(width, self._dim)], bias=False)
                self._projected = len(self._dims) * self._dim
        self._buffers += [self._projected] * 3

    def _add_towers(self, widths: Sequence[int]) -> None:
        self._tower = [*widths, 1]
        for _ in range(self._labels):
            self._add_block(list(pairwise(self._tower)))
            self._add_mlp_work(self._tower[:-1])

    def _live_values(self, narrow: float) -> float:
        """The most that is alive at once, besides the bottom MLP's values."""
        raise NotImplementedError

    def _kernel_values(self) -> float:
        """As `_live_values`, with our CPU kernels, which take and give fp32."""
        raise NotImplementedError

    def dense_model(self, precision: str) -> DenseModel:
        narrow = 1 if precision == "fp32" else 0.5
        bottom = sum(self._bottom)
        outputs = self._pooled + self._linear_values

        def with_gradient(live: float) -> float:
            """The gradients of the vectors and of the linear term are joined for the lookup."""
            return max(live + self._linear_values, 2 * outputs) if self._linear_values else live

        def activation_bytes(live: float) -> float:
            return 4 * max(bottom + with_gradient(live) - 2 * outputs, _mlp_values(self._bottom))

        return replace(
            super().dense_model(precision),
            activation_bytes=activation_bytes(self._live_values(1)),
            kernel_activation_bytes=activation_bytes(self._kernel_values()),
            buffers=tuple(4 * width for width in self._buffers if width),
            scratch=tuple(4 * width for width in self._scratch),
            overlapped_flops=6
            * sum(inputs * outputs for inputs, outputs in pairwise(self._bottom)),
            mlp_flops=self._sparse_flops,
            pairs=self._pairs,
            live_bytes=4 * (narrow * bottom + with_gradient(self._live_values(narrow))),
            waiting_bytes=4 * narrow * (bottom + 2 * self._dim),  # and its output's gradients
            blocks=tuple(self._blocks),
            root=tuple(self._root),
        )


def _mlp_values(widths: Sequence[int]) -> int:
    """What our kernel holds in backward, besides the input: all outputs, and two gradients."""
    return sum(widths) + widths[-1]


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
        self._pairs = self._count * (self._count - 1) // 2
        self._buffers.append(self._top[0])

    def _kernel_values(self) -> float:
        vectors = (self._count - 1) * self._dim
        saved = vectors + (self._pooled if self._projected else 0)
        copied = self._pooled if self._linear_values else 0  # out of the lookup's output
        top = self._top[:-1]
        return saved + top[0] + max(_mlp_values(top), vectors, copied + sum(top[1:]))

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
        self._buffers += [self._vectors, *([self._vectors] * 7 + [cross_rank] * 2) * cross_layers]
        self._add_top([self._vectors, *top])

    def _kernel_values(self) -> float:
        cross = 3 * self._vectors if self._cross_values else 0
        return self._vectors + self._cross_values + max(_mlp_values(self._top[:-1]), cross)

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
        self._buffers += [self._vectors, *[self._factors] * 5]  # the squares, and their gradient

    def _kernel_values(self) -> float:
        top = self._vectors + _mlp_values(self._top[:-1])
        return self._pooled + self._projected + max(top, self._vectors + 3 * self._factors)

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
        self._buffers.append(self._vectors)

    def _kernel_values(self) -> float:
        other_towers = (self._labels - 1) * sum(self._tower[1:])
        towers = sum(self._shared[1:]) + other_towers + _mlp_values(self._tower[:-1])
        return self._vectors + max(towers, _mlp_values(self._shared))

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
        self._expert = [self._vectors, *shared]
        for _ in range(experts):
            self._add_mlp(self._expert)
        gates = self._labels * experts
        self._root += self._counted([(self._vectors, gates)])
        self._opinions = experts * shared[-1]  # the experts' outputs, stacked
        mixtures = self._labels * shared[-1]
        self._buffers += [self._vectors, self._opinions, mixtures] * 2
        self.flops += 6 * gates * shared[-1]
        self._add_towers([shared[-1], *top])
        self._experts_values = self._vectors + experts * sum(shared) + gates + self._opinions
        self._towers_values = mixtures + self._labels * sum(self._tower[1:])

    def _kernel_values(self) -> float:
        towers = self._towers_values + _mlp_values(self._tower[:-1]) - sum(self._tower[1:])
        mixing = self._opinions + self._labels * self._tower[0]
        # The gradient of the opinions takes their place. That of the vectors is being summed.
        expert = self._vectors + _mlp_values(self._expert) - sum(self._expert[1:])
        return self._experts_values + max(towers, mixing, expert)

    def _live_values(self, narrow: float) -> float:
        forward = self._pooled + narrow * self._towers_values
        towers = self._towers_values + 2 * max(self._tower)
        mixing = self._opinions + self._labels * self._tower[0]
        experts = 3 * self._vectors  # the gradients of two readers of the vectors, and their sum
        return narrow * self._experts_values + max(forward, narrow * max(towers, mixing, experts))
