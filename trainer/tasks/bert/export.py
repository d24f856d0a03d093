"""BERT as a folder that transformers loads."""

import json
import shutil

from safetensors.torch import save

from shardwright.conf.data_schema import TextData
from shardwright.conf.model_schema import BertModel
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.tasks.bert import hub
from shardwright.trainer.tasks.bert.spec import architecture_of
from shardwright.trainer.tasks.exporting import ExportRequest

FORMAT_VERSION = 3


def export(request: ExportRequest) -> None:
    request.refuse_small_exports()
    config, checkpoint, folder = request.config, request.checkpoint, request.folder
    hub.require_transformers()
    from transformers import BertConfig

    assert isinstance(config.model, BertModel) and isinstance(config.data, TextData)
    assets = checkpoint / "assets"
    manifest = read_manifest(checkpoint)
    weights = {
        key.removeprefix("model/"): read_tensor(checkpoint, manifest, key).float()
        for key in manifest["tensors"]
        if key.startswith("model/") and ".decoder." not in key  # the decoder is tied
    }
    special = json.loads((assets / "meta.json").read_text())["special"]
    sizes = {"vocab_size": len(weights["cls.predictions.bias"]), "pad_token_id": special["pad"]}
    architecture = architecture_of(config.model, config.data.sequence_length) | sizes
    BertConfig(**architecture | {"architectures": ["BertForPreTraining"]}).save_pretrained(folder)
    metadata = {"format": "pt", "format_version": str(FORMAT_VERSION)}
    (folder / "model.safetensors").write_bytes(save(weights, metadata))
    shutil.copyfile(assets / "tokenizer.json", folder / "tokenizer.json")
    tokenizer = json.loads((assets / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = {token_id: token for token, token_id in dict(tokenizer["model"]["vocab"]).items()}
    settings = {f"{role}_token": tokens[token_id] for role, token_id in special.items()}
    settings["do_lower_case"] = (tokenizer["normalizer"] or {}).get("lowercase", False)
    settings["model_max_length"] = architecture["max_position_embeddings"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
