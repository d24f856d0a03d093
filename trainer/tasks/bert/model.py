"""transformers' BERT, with logits for masked positions only, built without a whole word table."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import BertConfig, BertForPreTraining

from shardwright.errors import ShardwrightError, listing
from shardwright.sharding.weights.parameter import TableParameter
from shardwright.sharding.weights.tensor import read_own_rows


class MaskedBert(BertForPreTraining):  # type: ignore[misc]
    def forward(
        self, tokens: Tensor, segments: Tensor, attended: Tensor | None, masked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Logits of the masked tokens, [M, vocabulary], and of the next-sentence task, [B, 2].

        `tokens`, `segments` and `attended` are [B, length]. `masked` is [M] flat positions in them.
        """
        if attended is not None:
            # A mask of 4 dimensions goes to the attention as it is. Of one of 2, transformers would
            # read from the device whether it hides anything.
            attended = attended[:, None, None, :]
        states, pooled = self.bert(tokens, attention_mask=attended, token_type_ids=segments)[:2]
        logits: tuple[Tensor, Tensor] = self.cls(
            states.flatten(0, 1).index_select(0, masked), pooled
        )
        return logits


def build_bert(architecture: dict[str, Any]) -> nn.Module:
    """The model as transformers initialises it, but with the word table on the meta device."""
    settings = architecture | {"vocab_size": 1, "pad_token_id": 0}
    model = MaskedBert(BertConfig(**settings | {"attn_implementation": "sdpa"}))  # takes bool masks
    rows = architecture["vocab_size"]
    dim = architecture["hidden_size"]
    padding = architecture["pad_token_id"]
    model.config.vocab_size = rows
    model.config.pad_token_id = padding
    word_embeddings = nn.Embedding(rows, dim, padding_idx=padding, device="meta")
    decoder = nn.Linear(dim, rows, device="meta")
    decoder.weight = word_embeddings.weight
    decoder.bias = nn.Parameter(torch.zeros(rows))
    model.set_input_embeddings(word_embeddings)
    model.set_output_embeddings(decoder)
    return model


def init_word_embeddings(model: Any) -> None:
    """Give the sharded word table BERT's first values. Collective."""
    word_embeddings = model.get_input_embeddings()
    nn.init.normal_(word_embeddings.weight, std=model.config.initializer_range)
    word_embeddings.weight.table.assign(
        word_embeddings.padding_idx, torch.zeros(1, word_embeddings.embedding_dim)
    )


@torch.no_grad()
def load_weights(model: nn.Module, path: Path) -> None:
    """Each rank reads only its own rows of a table. Heads that the file lacks stay as they are."""
    try:
        with safe_open(path, "pt") as file:
            stored_keys = {_current_name(key): key for key in file.keys()}  # noqa: SIM118
            parameters = dict(model.named_parameters())
            missing = [
                name
                for name in parameters
                if name not in stored_keys and not name.startswith(("cls.", "bert.pooler."))
            ]
            if missing:
                raise ShardwrightError(f"model.pretrained: {path} lacks {listing(missing)}")
            for name in parameters.keys() & stored_keys.keys():
                _load_parameter(parameters[name], file.get_slice(stored_keys[name]), name)
    except (SafetensorError, OSError) as error:
        raise ShardwrightError(f"model.pretrained: cannot read {path}: {error}") from None


def _load_parameter(parameter: Tensor, source: Any, name: str) -> None:
    if list(parameter.shape) != source.get_shape():
        raise ShardwrightError(
            f"model.pretrained: '{name}' has shape {source.get_shape()}, but config.json calls for "
            f"{list(parameter.shape)}"
        )
    if not isinstance(parameter, TableParameter):
        parameter.copy_(source[:])
        return
    read_own_rows(parameter.table, source.__getitem__)


def _current_name(key: str) -> str:
    """Old checkpoints name LayerNorm's parameters otherwise, and a bare encoder has no prefix."""
    key = key.replace("LayerNorm.gamma", "LayerNorm.weight")
    key = key.replace("LayerNorm.beta", "LayerNorm.bias")
    return key if key.startswith(("bert.", "cls.")) else f"bert.{key}"
