"""From a checkpoint to its config, its trainer and the rows that a command is to score."""

from dataclasses import replace
from pathlib import Path

from shardwright.conf.data_schema import ClickFiles, FileData, InteractionData
from shardwright.conf.schema import Config
from shardwright.errors import ShardwrightError
from shardwright.file_io import check_writable
from shardwright.sharding.checkpoint.loading import load
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec, task_module
from shardwright.trainer.checkpoint.resume_checks import is_same_data
from shardwright.trainer.checkpoint.trusted_code import trusted_config
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.inference.source import source_checkpoint
from shardwright.trainer.tasks.spec import TaskSpec
from shardwright.trainer.trainer import Trainer


def restore_trainer(command: Config, comm: Communicator, name: str) -> Trainer:
    """The saved model for the command `name`. Its evaluation rows are `command.input`, if given."""
    labelled = name == "evaluate"
    with source_checkpoint(command, name, quiet=comm.rank != 0) as checkpoint:
        config = scoring_config(trusted_config(checkpoint, command), command, labelled=labelled)
        if not labelled:
            _check_command(config, name)
        spec = rows_to_score(config, command, checkpoint, labelled=labelled)
        if not spec.eval_rows:
            raise ShardwrightError("this run held no rows out: give input=FILE")
        trainer, _ = build_trainer(config, comm, spec)
        load(checkpoint, {"model": trainer.model}, comm)
    return trainer


def scoring_config(saved: Config, command: Config, *, labelled: bool) -> Config:
    """The saved run's config, with this command's input and cluster."""
    data = saved.data
    if isinstance(data, FileData) and command.input_cache_dir:
        data = replace(data, cache_dir=command.input_cache_dir)
    elif isinstance(data, FileData) and data.cache_dir:
        try:
            check_writable(Path(data.cache_dir).expanduser())
        except OSError:  # the run is another user's, or from another host
            data = replace(data, cache_dir=None)
    if command.input is not None:
        if not isinstance(data, FileData):
            raise ShardwrightError("input: this run was trained on synthetic data, not on files")
        data = replace(data, path=command.input, eval_path=None)
        if isinstance(data, ClickFiles | InteractionData) and not labelled:  # no row may be missed
            data = replace(data, skip_malformed=False)
    # No optimizer state is needed, and the plan is made for the ranks that are here now.
    plain_sgd = replace(
        saved.optim.tables, name="sgd", weight_decay=0.0, eps=None, betas=None, momentum=None
    )
    cluster = command.cluster
    if cluster.disk_per_rank is None:  # tables that needed a disk will need it again
        cluster = replace(
            cluster, disk_per_rank=saved.cluster.disk_per_rank, disk_dir=saved.cluster.disk_dir
        )
    return replace(
        saved,
        data=data,
        optim=replace(saved.optim, tables=plain_sgd, per_table={}),
        train=replace(saved.train, compile=False),  # only training steps are compiled
        cluster=cluster,
        planner=command.planner,
        kernel=command.kernel,
        checkpoint=command.checkpoint,
        export=command.export,
        input=command.input,
    )


def rows_to_score(config: Config, command: Config, checkpoint: Path, *, labelled: bool) -> TaskSpec:
    """Its evaluation rows are `command.input`, or the run's. `config` is from `scoring_config`."""
    if command.input is None:
        return _held_out_rows(config, checkpoint, labelled=labelled)
    return load_task_spec(config, Reuse(checkpoint / "assets", scoring=True, labelled=labelled))


def _check_command(config: Config, name: str) -> None:
    fitting = task_module(config, "spec").WRITTEN_BY
    if fitting != name:
        advice = f"use `shardwright {fitting}`" if fitting else "export it, for its own library"
        models = "click models" if name == "predict" else "retrieval models"
        raise ShardwrightError(f"{name} is for {models}, not model={config.model.name}: {advice}")


def _held_out_rows(config: Config, checkpoint: Path, *, labelled: bool) -> TaskSpec:
    """The run's own data. It is refused if it has changed: other rows would count as held out."""
    advice = "To score other rows, give input=FILE."
    try:
        spec = load_task_spec(
            config, Reuse(checkpoint / "assets", labelled=labelled, held_out=True)
        )
    except ShardwrightError as error:
        raise ShardwrightError(
            f"cannot read the rows that the run held out: {str(error).rstrip('.')}. {advice}"
        ) from None
    if spec.digest is not None and not is_same_data(checkpoint, spec):
        assert isinstance(config.data, FileData)
        files = f"data.path ({config.data.path})"
        if config.data.eval_path:
            files += f" or data.eval_path ({config.data.eval_path})"
        raise ShardwrightError(
            f"the data in {files} has changed since the run, so the rows that it held out are "
            f"not known. Restore the data. {advice}"
        )
    return spec
