"""How a click model is called: what it gets, and the forms that its answer may take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.sharding.modules.jagged import JaggedBatch
from shardwright.trainer.data.click.rows import Label


class ModelBatch(NamedTuple):
    """The argument of a model's `forward`. A rank may get a batch of no samples.

    Attributes:
        numeric: [samples, features.numeric] in fp32, scaled.
        ids: a bag for each sample and each of `features.ids`, with weights if any feature has them.
    """

    numeric: Tensor
    ids: JaggedBatch


def as_outputs(answer: object, labels: Sequence[Label], samples: int) -> Tensor:
    """What a model returned for `samples` samples, as [samples, labels] in fp32.

    It may return that shape, a dict of [samples] by label name, or for one label [samples]. An
    output is a logit for a binary label, and for a number it is in deviations from the mean.
    """
    if isinstance(answer, Tensor) and answer.is_floating_point():
        if answer.shape == (samples, len(labels)):
            return answer.float()
        if len(labels) == 1 and answer.shape == (samples,):
            return answer.float().unsqueeze(1)
    names = [label.name for label in labels]
    if isinstance(answer, Mapping) and set(answer) == set(names):
        columns = [answer[name] for name in names]
        if all(_is_column(column, samples) for column in columns):
            return torch.stack([column.float().reshape(samples) for column in columns], 1)
    raise ShardwrightError(
        f"the model's forward() must return one output a label: floats of shape [samples, "
        f"{len(labels)}], or a dict of [samples] with the keys {', '.join(names)}. For {samples} "
        f"samples it returned {_described(answer)}."
    )


def _is_column(value: object, samples: int) -> bool:
    is_floats = isinstance(value, Tensor) and value.is_floating_point()
    return is_floats and getattr(value, "shape", None) in ((samples,), (samples, 1))


def _described(answer: object) -> str:
    if isinstance(answer, Tensor):
        return f"{str(answer.dtype).removeprefix('torch.')} of shape {list(answer.shape)}"
    if isinstance(answer, Mapping):
        entries = ", ".join(f"{key}: {_described(value)}" for key, value in answer.items())
        return f"{{{entries}}}"
    return "None" if answer is None else f"a {type(answer).__name__}"
