"""Files of a Hugging Face model, from a folder or from the hub."""

import json
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ShardwrightError(
            "model=bert needs the extra 'bert'. Install it with: pip install 'transformers>=5,<6' "
            "(or, in a checkout of Shardwright: pip install '.[bert]')"
        )


def model_file(name: str, file: str) -> Path:
    """A file of the model `name`, downloaded if need be."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / file).is_file():
            raise ShardwrightError(f"model.pretrained: {folder} has no {file}")
        return folder / file
    import huggingface_hub

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # the hub and the network raise many kinds
        reason = str(error).strip().splitlines()[0]
        raise ShardwrightError(
            f"model.pretrained: '{name}' is no folder, and its {file} cannot be fetched: {reason}"
        ) from None


def bert_config(name: str) -> dict[str, Any]:
    path = model_file(name, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ShardwrightError(f"model.pretrained: {path} is not valid JSON: {error}") from None
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if model_type != "bert":
        raise ShardwrightError(
            f"model.pretrained: '{name}' is a model of type {model_type}, not bert"
        )
    if not config.get("tie_word_embeddings", True):
        raise ShardwrightError(f"model.pretrained: '{name}' has an untied output layer")
    return dict(config)
