"""A checkpoint as files that need no Shardwright. One process does it, a table at a time."""

from functools import partial
from pathlib import Path

from torch import Tensor

from shardwright.conf.schema import (
    BertModel,
    Config,
)
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.checkpoint.saved_runs import saved_config
from shardwright.trainer.inference.source import destination, source_checkpoint
from shardwright.trainer.tasks.bert.export import export_bert
from shardwright.trainer.tasks.click.export import export_clicks
from shardwright.trainer.tasks.click.table_file import write_table


def export(command: Config) -> Path:
    """Export the checkpoint that `command` names, and return the folder written."""
    with source_checkpoint(command) as checkpoint:
        output = destination(command, "export")
        with output.folder() as folder:
            _write_model(checkpoint, folder)
    return output.path


def _write_model(checkpoint: Path, folder: Path) -> None:
    manifest = read_manifest(checkpoint)
    config = saved_config(checkpoint)

    def read(name: str) -> Tensor:
        return read_tensor(checkpoint, manifest, f"model/{name}").float()

    if isinstance(config.model, BertModel):
        names = [
            key.removeprefix("model/") for key in manifest["tensors"] if key.startswith("model/")
        ]
        # The decoder is left out, since it is tied.
        weights = {name: read(name) for name in names if ".decoder." not in name}
        export_bert(config, checkpoint / "assets", weights, folder)
    else:
        copy_table = partial(write_table, checkpoint, manifest["tensors"])
        export_clicks(config, checkpoint / "assets", read, copy_table, folder)
