"""BERT and its text, described without torch."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardwright.conf.data_schema import TextData
from shardwright.conf.model_schema import BertModel
from shardwright.conf.schema import Config, Train
from shardwright.errors import ShardwrightError
from shardwright.planner.cost.fsdp import linear_shapes
from shardwright.planner.specs.job import DenseModel, TableSpec
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.text.masked import SPECIALS_PER_SAMPLE, MaskedText, open_text
from shardwright.trainer.tasks.bert import hub
from shardwright.trainer.tasks.spec import SpecRequest, TaskSpec, prepared_fields
from shardwright.units import MIB

DATA = (TextData,)
WRITTEN_BY = None


class _Size(NamedTuple):
    hidden: int
    layers: int
    heads: int
    dropout: float


_SIZES = {
    # That of Turc et al. (2019), without its dropout.
    "tiny": _Size(hidden=128, layers=2, heads=2, dropout=0.0),
    "base": _Size(hidden=768, layers=12, heads=12, dropout=0.1),
    "large": _Size(hidden=1024, layers=24, heads=16, dropout=0.1),
}
_LIBRARY_BYTES = 70 * MIB  # transformers and what it imports; measured
_FRAGMENTATION = 1.25  # what the allocator holds, over the values that are alive; measured
_MOST_PADDING_ROWS = 128  # a vocabulary is often rounded up to a multiple of 8, 64 or 128


@dataclass(frozen=True)
class BertSpec(TaskSpec):
    data: MaskedText
    architecture: dict[str, Any]  # the arguments of transformers' BertConfig
    pretrained: str | None


def load_spec(config: Config, request: SpecRequest) -> BertSpec:
    return bert_spec(config, request.reuse)


def bert_spec(config: Config, reuse: Reuse | None = None) -> BertSpec:
    model = config.model
    text = config.data
    assert isinstance(model, BertModel) and isinstance(text, TextData)
    hub.require_transformers()
    architecture = architecture_of(model, text.sequence_length)
    data = open_text(text, text.tokenizer or model.pretrained, config.seed, reuse)
    rows = architecture.setdefault("vocab_size", data.vocabulary_size)
    if not 0 <= rows - data.vocabulary_size < _MOST_PADDING_ROWS:
        raise ShardwrightError(
            f"data.tokenizer: '{text.tokenizer or model.pretrained}' does not fit the model: "
            f"it has {data.vocabulary_size:,} tokens, and '{model.pretrained}' has {rows:,}"
        )
    architecture["pad_token_id"] = data.special["pad"]
    length = text.sequence_length
    masked = max(1, round((length - SPECIALS_PER_SAMPLE) * text.mask_fraction))
    return BertSpec(
        tables=_tables(architecture, length, masked),
        dense=replace(
            _dense_model(architecture, length, masked),
            live_bytes=4 * _live_values(architecture, length, masked, config.train),
        ),
        train_rows=data.train_rows,
        eval_rows=data.eval_rows,
        data_bytes=data.resident_bytes,
        data=data,
        architecture=architecture,
        pretrained=model.pretrained,
        library_bytes=_LIBRARY_BYTES,
        **prepared_fields(data.folder),
    )


def _tables(architecture: dict[str, Any], length: int, masked: int) -> tuple[TableSpec, ...]:
    """BERT's three tables, for samples of `length` tokens of which `masked` are predicted."""

    def table(name: str, rows: int, ids_per_sample: int, projected: int = 0) -> TableSpec:
        return TableSpec(
            f"bert.embeddings.{name}_embeddings",
            rows,
            architecture["hidden_size"],
            pooling=ids_per_sample,
            pooled=False,
            projected=projected,
            may_pad=name == "word",
        )

    return (
        table("word", architecture["vocab_size"], ids_per_sample=length, projected=masked),
        # Positions are looked up once a batch, not once a sample.
        table("position", architecture["max_position_embeddings"], ids_per_sample=1),
        table("token_type", architecture["type_vocab_size"], ids_per_sample=length),
    )


def architecture_of(model: BertModel, length: int) -> dict[str, Any]:
    """The arguments of transformers' BertConfig, for sequences of `length` tokens."""
    hidden, layers, heads, dropout = _SIZES["base" if model.pretrained else model.size]
    architecture: dict[str, Any] = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": 4 * hidden,
        "max_position_embeddings": 512 if model.pretrained else max(512, length),
        "type_vocab_size": 2,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }
    if model.pretrained:
        architecture |= {"vocab_size": 30522} | hub.bert_config(model.pretrained)
    if model.dropout is not None:
        architecture["hidden_dropout_prob"] = model.dropout
        architecture["attention_probs_dropout_prob"] = model.dropout
    if length > architecture["max_position_embeddings"]:
        raise ShardwrightError(
            f"data.sequence_length is {length}, but '{model.pretrained}' has only "
            f"{architecture['max_position_embeddings']} positions"
        )
    return architecture


def _live_values(architecture: dict[str, Any], length: int, masked: int, train: Train) -> float:
    """The most fp32 values that one sample has alive at once on an accelerator.

    There, attention keeps no matrix of scores, and dropout keeps a byte for each value.
    """
    hidden = architecture["hidden_size"]
    inner = architecture["intermediate_size"]
    narrow = 1 if train.precision == "fp32" else 0.5
    saved = narrow * (8 * hidden + 2 * inner)  # by a layer, for a token
    if train.precision != train.dense_precision:  # under autocast, LayerNorm stays in fp32
        saved += 2 * hidden
    if architecture["hidden_dropout_prob"]:
        saved += 2 * hidden / 4
    # The loss has the log-probabilities and two gradients. Later the last layer has its own.
    backward = max(3 * masked * architecture["vocab_size"], length * (narrow * inner + hidden))
    return float(length * (architecture["num_hidden_layers"] * saved + 2 * hidden) + backward)


def _dense_model(architecture: dict[str, Any], length: int, masked: int) -> DenseModel:
    """The parameters outside the tables, and the activations and flops of one sample."""
    hidden = architecture["hidden_size"]
    inner = architecture["intermediate_size"]
    layers = architecture["num_hidden_layers"]
    rows = architecture["vocab_size"]
    matrices = 4 * hidden**2 + 2 * hidden * inner  # the values in one layer's weight matrices
    square = (hidden, hidden)
    two_layer_norms = ((hidden, 1),) * 4
    layer = linear_shapes([*[square] * 4, (hidden, inner), (inner, hidden)]) + two_layer_norms
    # The output heads, with the pooler and the embeddings' LayerNorm.
    heads = (*linear_shapes([square, square, (hidden, 2)]), (rows, 1), *two_layer_norms)
    saved = 8 * hidden + 2 * inner  # values that a layer keeps for backward, a token
    if architecture["hidden_dropout_prob"]:
        saved += 2 * hidden
    if architecture["attention_probs_dropout_prob"]:
        saved += 3 * architecture["num_attention_heads"] * length
    values = length * (layers * saved + 4 * hidden) * _FRAGMENTATION + 2 * masked * rows
    return DenseModel(
        parameters=sum(map(math.prod, layers * layer + heads)),
        activation_bytes=4 * values,
        flops=6 * length * layers * (matrices + 2 * length * hidden),
        blocks=(layer,) * layers,
        root=heads,
    )
