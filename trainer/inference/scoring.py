"""Evaluating and predicting from a checkpoint, on any number of ranks."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from shardwright.conf.compose import from_fields
from shardwright.conf.schema import ClickFiles, Config, FileData
from shardwright.errors import ShardwrightError
from shardwright.sharding.checkpoint.loading import load
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.checkpoint.saved_runs import run_metadata
from shardwright.trainer.data.files import Reuse
from shardwright.trainer.inference.destination import destination, source_checkpoint
from shardwright.trainer.monitoring.progress import describe_scores
from shardwright.trainer.tasks.click.task import ClickTask
from shardwright.trainer.trainer import Trainer


def evaluate(config: Config, comm: Communicator) -> int:
    scores = _restore_trainer(config, comm, labelled=True).evaluate()
    if comm.rank == 0:
        if config.output == "json":
            print(json.dumps(scores))
        else:
            print(f"Evaluation, {describe_scores(scores)}")
    return 0


def predict(config: Config, comm: Communicator) -> int:
    """One probability for each input row, in input order."""
    trainer = _restore_trainer(config, comm, labelled=False)
    if not isinstance(trainer.task, ClickTask):
        raise ShardwrightError(
            "predict is for click models: export BERT, and use it in transformers"
        )
    with trainer.scoring() as batches:
        logits = (trainer.model(batch.numeric, batch.ids) for batch in batches)
        gathered = (torch.cat(comm.all_gather(local.sigmoid())) for local in logits)
        if comm.rank != 0:
            for _ in gathered:  # take part in every all_gather; rank 0 alone writes
                pass
            return 0
        with destination(config, "predictions.csv") as (partial, final), partial.open("w") as file:
            file.write("score\n")
            for scores in gathered:
                file.writelines(f"{score:.9g}\n" for score in scores.tolist())
    print(f"{trainer.eval_rows:,} scores are in {final}")
    return 0


def _restore_trainer(command: Config, comm: Communicator, *, labelled: bool) -> Trainer:
    """The saved model, with `command.input` as its evaluation rows, or else its held-out ones."""
    checkpoint: Path = source_checkpoint(command)
    saved = from_fields(run_metadata(checkpoint)["config"])
    reuse = Reuse(checkpoint / "assets", scoring=command.input is not None, labelled=labelled)
    config = _scoring_config(saved, command, labelled=labelled)
    spec = load_task_spec(config, reuse)
    if not spec.eval_rows:
        raise ShardwrightError("this run held no rows out: give input=FILE")
    trainer, _ = build_trainer(config, comm, spec)
    load(checkpoint, {"model": trainer.model}, comm)
    return trainer


def _scoring_config(saved: Config, command: Config, *, labelled: bool) -> Config:
    """The saved run's config, with this command's input and cluster."""
    data = saved.data
    if command.input is not None:
        if not isinstance(data, FileData):
            raise ShardwrightError("input: this run was trained on synthetic data, not on files")
        data = replace(data, path=command.input, eval_path=None)
        if isinstance(data, ClickFiles) and not labelled:  # scores must line up with the rows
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
        cluster=cluster,
        planner=command.planner,
        kernel=command.kernel,
        checkpoint=command.checkpoint,
    )
