"""BERT and its text, described without torch."""

from dataclasses import dataclass
from typing import Any

from shardwright.conf.schema import BertModel, Config, TextData
from shardwright.errors import ShardwrightError
from shardwright.planner.specs.job import DenseModel, TableSpec
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.data.text.masked import MaskedText, open_text
from shardwright.trainer.tasks.bert import hub
from shardwright.trainer.tasks.spec import TaskSpec, files_of
from shardwright.units import MIB

# Hidden size, layers, heads, dropout. Tiny is that of Turc et al. (2019), without its dropout.
_SIZES = {"tiny": (128, 2, 2, 0.0), "base": (768, 12, 12, 0.1), "large": (1024, 24, 16, 0.1)}
_LIBRARY_BYTES = 70 * MIB  # transformers and what it imports; measured, like the next
_FRAGMENTATION = 1.25  # what the allocator holds, over the values that are alive
_MOST_PADDING_ROWS = 128  # a vocabulary is often rounded up to a multiple of 8, 64 or 128


@dataclass(frozen=True)
class BertSpec(TaskSpec):
    data: MaskedText
    architecture: dict[str, Any]  # the arguments of transformers' BertConfig
    pretrained: str | None


def bert_spec(config: Config, reuse: Reuse | None = None) -> BertSpec:
    model, text = config.model, config.data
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
    length, masked = (
        text.sequence_length,
        max(1, round((text.sequence_length - 3) * text.mask_fraction)),
    )
    uses = {
        "word": (rows, length, masked),
        "position": (architecture["max_position_embeddings"], 1, 0),  # once a batch, not a sample
        "token_type": (architecture["type_vocab_size"], length, 0),
    }
    tables = tuple(
        TableSpec(
            f"bert.embeddings.{name}_embeddings",
            size,
            architecture["hidden_size"],
            pooling=ids,
            pooled=False,
            projected=projected,
        )
        for name, (size, ids, projected) in uses.items()
    )
    dense = _dense(architecture, length, masked)
    sizes = data.train_rows, data.eval_rows, data.resident_bytes
    return BertSpec(
        tables,
        dense,
        *sizes,
        data,
        architecture,
        model.pretrained,
        library_bytes=_LIBRARY_BYTES,
        **files_of(data.folder),
    )


def architecture_of(model: BertModel, length: int) -> dict[str, Any]:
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


def _dense(architecture: dict[str, Any], length: int, masked: int) -> DenseModel:
    hidden, inner = architecture["hidden_size"], architecture["intermediate_size"]
    layers, rows = architecture["num_hidden_layers"], architecture["vocab_size"]
    matrices = 4 * hidden**2 + 2 * hidden * inner
    heads = 2 * hidden**2 + 8 * hidden + 2 + rows  # with the pooler and the embeddings' LayerNorm
    saved = 8 * hidden + 2 * inner  # values that a layer keeps for backward, a token
    if architecture["hidden_dropout_prob"]:
        saved += 2 * hidden
    if architecture["attention_probs_dropout_prob"]:
        saved += 3 * architecture["num_attention_heads"] * length
    values = length * (layers * saved + 4 * hidden) * _FRAGMENTATION + 2 * masked * rows
    return DenseModel(
        parameters=layers * (matrices + 9 * hidden + inner) + heads,
        activation_bytes=4 * values,
        flops=6 * length * layers * (matrices + 2 * length * hidden),
    )
