"""Evaluating and predicting from a checkpoint, on any number of ranks."""

import csv
import json
from itertools import starmap

import torch

from shardwright.conf.schema import Config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference.restoring import restore_trainer
from shardwright.trainer.inference.source import destination
from shardwright.trainer.monitoring.scores import describe_scores
from shardwright.trainer.tasks.protocol import Predicting


def evaluate(config: Config, comm: Communicator) -> int:
    scores = restore_trainer(config, comm, "evaluate").evaluate()
    if comm.rank == 0:
        if config.output == "json":
            print(json.dumps(scores))
        else:
            print(f"Evaluation, {describe_scores(scores)}")
    return 0


def predict(config: Config, comm: Communicator) -> int:
    """A prediction for each input row and label, in input order."""
    with comm.raising_on_all_ranks():
        output = destination(config, "predictions.csv") if comm.rank == 0 else None
    trainer = restore_trainer(config, comm, "predict")
    task = trainer.task
    assert isinstance(task, Predicting)
    columns = task.prediction_columns
    with trainer.scoring() as batches:
        local = (task.predict(trainer.model, batch) for batch in batches)
        gathered = (torch.cat(comm.all_gather(scores)).view(-1, len(columns)) for scores in local)
        if output is None:
            for _ in gathered:  # take part in every all_gather; rank 0 alone writes
                pass
            return 0
        with output.file() as file:
            csv.writer(file, lineterminator="\n").writerow(columns)
            line = ",".join(["{:.9g}"] * len(columns)) + "\n"
            for scores in gathered:
                file.writelines(starmap(line.format, scores.tolist()))
    output.say(f"{trainer.eval_rows:,} scores are in {output.path}")
    return 0
