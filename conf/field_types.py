"""The types of config keys, with their limits."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from shardwright.planner.constraints import as_list
from shardwright.planner.specs.job import MAX_DIM, MAX_RANKS, MAX_ROWS
from shardwright.units import parse_size

Count = Annotated[int, Field(ge=1, le=2**48)]
Width = Annotated[int, Field(ge=1, le=MAX_DIM)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[int, BeforeValidator(parse_size)]
Columns = Annotated[tuple[str, ...], BeforeValidator(as_list)]
TableRule = Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "lamb"]
IdKind = Literal["vocabulary", "hash", "identity", "dynamic"]
Transform = Literal["log", "sqrt", "none"]
Quantiles = Annotated[int, Field(ge=2, le=2**16)]
Rows = Annotated[int, Field(ge=1, le=MAX_ROWS)]
Text = Annotated[str, Field(min_length=1)]
# A value in a file. Hydra reads `true` as a boolean.
Cell = Annotated[Text, BeforeValidator(lambda cell: str(cell) if isinstance(cell, bool) else cell)]
WorldSize = Annotated[int, Field(ge=1, le=MAX_RANKS)]


Separator = Annotated[Text, BeforeValidator(lambda text: "\t" if text == "\\t" else text)]
