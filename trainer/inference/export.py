"""A checkpoint as files that need no Shardwright. One process does it, a table at a time."""

from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.trainer.catalogue import task_module
from shardwright.trainer.checkpoint.trusted_code import trusted_config
from shardwright.trainer.inference.source import destination, source_checkpoint


def export(command: Config) -> Path:
    """Export the checkpoint that `command` names, and return the folder written."""
    with source_checkpoint(command) as checkpoint:
        config = trusted_config(checkpoint, command)
        output = destination(command, "export")
        with output.folder() as folder:
            task_module(config, "export").export(config, checkpoint, folder)
    return output.path
