"""A checkpoint as files that need no Shardwright. One process does it, a table at a time."""

from functools import partial
from pathlib import Path

from shardwright.conf.schema import Config
from shardwright.trainer.catalogue import task_module
from shardwright.trainer.checkpoint.trusted_code import trusted_config
from shardwright.trainer.inference.restoring import rows_to_score, scoring_config
from shardwright.trainer.inference.source import destination, source_checkpoint
from shardwright.trainer.tasks.exporting import ExportRequest, WritesDeltas


def export(command: Config) -> Path | str:
    """Export the checkpoint that `command` names, and return the folder or URL written."""
    with source_checkpoint(command, "export") as checkpoint:
        config = scoring_config(trusted_config(checkpoint, command), command, labelled=False)
        load_rows = partial(rows_to_score, config, command, checkpoint, labelled=False)
        output = destination(command, "export")
        exporter = task_module(config, "export")
        if config.export.since and isinstance(exporter, WritesDeltas):
            location = command.to or str(output.path)
            if exporter.has_delta(config, checkpoint, location):  # the command is a retry
                return output.path
        with output.folder() as folder:
            request = ExportRequest(config, checkpoint, folder, str(output.path), load_rows)
            exporter.export(request)
    return output.path
