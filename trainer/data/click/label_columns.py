"""From the data keys to how each label is read."""

from dataclasses import dataclass
from typing import Literal

from shardwright.conf.schema import ClickFiles, LabelOverride, TableData


@dataclass(frozen=True)
class LabelColumn:
    name: str
    kind: Literal["binary", "number"] = "binary"
    threshold: float | None = None  # a value of this or more is 1
    positives: tuple[str, ...] = ()  # the values that are 1, where they are named
    optional: bool = False  # a row may lack it, since it is one of several


def label_columns(config: ClickFiles) -> tuple[LabelColumn, ...]:
    if not isinstance(config, TableData):
        return (LabelColumn("click" if config.name == "avazu" else "label"),)
    default = LabelOverride(threshold=config.label_threshold, positive=config.label_positive)
    labels = []
    for name in config.labels:
        rule = config.per_label.get(name, default)
        labels.append(
            LabelColumn(name, rule.kind, rule.threshold, rule.positive, len(config.labels) > 1)
        )
    return tuple(labels)
