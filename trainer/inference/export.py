"""A checkpoint as files that need no Shardwright. One process does it, a table at a time."""

from functools import partial
from pathlib import Path

from torch import Tensor

from shardwright.conf.compose import from_fields
from shardwright.conf.schema import (
    BertModel,
    Config,
)
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import check_assets, read_manifest
from shardwright.trainer.checkpoint.saved_runs import run_metadata
from shardwright.trainer.inference.destination import destination, source_checkpoint
from shardwright.trainer.tasks.bert.export import export_bert
from shardwright.trainer.tasks.click.export import export_clicks
from shardwright.trainer.tasks.click.table_file import write_table


def export(given: Config) -> Path:
    checkpoint = source_checkpoint(given)
    manifest, config = read_manifest(checkpoint), from_fields(run_metadata(checkpoint)["config"])
    check_assets(checkpoint, manifest)

    def read(name: str) -> Tensor:
        return read_tensor(checkpoint, manifest, f"model/{name}").float()

    with destination(given, "export") as (folder, final):
        folder.mkdir()
        if isinstance(config.model, BertModel):
            names = [
                k.removeprefix("model/") for k in manifest["tensors"] if k.startswith("model/")
            ]
            weights = {name: read(name) for name in names if ".decoder." not in name}  # it is tied
            export_bert(config, checkpoint / "assets", weights, folder)
        else:
            copy = partial(write_table, checkpoint, manifest["tensors"])
            export_clicks(config, checkpoint / "assets", read, copy, folder)
        for file in folder.glob("*.safetensors"):  # which are made readable by their owner alone
            file.chmod(folder.stat().st_mode & 0o666)
    return final
