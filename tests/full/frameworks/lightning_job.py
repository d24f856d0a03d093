"""FOLDER EPOCHS: trains up to EPOCHS with accumulation and clipping, from the last checkpoint.

The second epoch is compiled.
"""

import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import shardwright as sw
from tests.support import ranker


class Module(lightning.LightningModule):
    def __init__(self, origin):
        super().__init__()
        self.save_hyperparameters()
        self.net = ranker.Ranker(dynamic=True)

    def training_step(self, batch):
        return self.net(*batch)

    def validation_step(self, batch):
        self.log("loss", self.net(*batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = ranker.optimizer_of(self)
        return [optimizer], [{"scheduler": ranker.schedule(optimizer), "interval": "step"}]

    def cpu(self):
        raise AssertionError("tables on a GPU could not follow")


def trainer(**arguments):
    rules = {"net.users": ranker.RULES["users"], "tags": ranker.RULES["tags"]}
    return lightning.Trainer(
        strategy=sw.LightningStrategy(optimizer=rules, sharding="row_wise"),
        accelerator="cpu",
        devices=ranks,
        logger=False,
        enable_progress_bar=False,
        **arguments,
    )


def loader():
    rows = ranker.rows()
    sampler = torch.utils.data.DistributedSampler(rows, ranks, rank, shuffle=False)
    return DataLoader(rows, ranker.BATCH // ranks // 2, sampler=sampler)


folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
module = Module(origin=folder)
saver = ModelCheckpoint(folder / "saved", monitor="loss", save_last=True)
fitting = trainer(
    max_epochs=epochs, accumulate_grad_batches=2, gradient_clip_val=ranker.CLIP, callbacks=saver
)
model = torch.compile(module, backend="aot_eager") if epochs == 2 else module
fitting.fit(model, loader(), loader(), ckpt_path="last")
state = sw.full_state_dict(module.net)
if rank == 0:
    torch.save(state, folder / f"after_{epochs}.pt")

# A new module is sharded and loaded to be scored.
(scores,) = trainer().validate(Module(origin=None), loader(), ckpt_path=saver.best_model_path)
assert scores["loss"] == pytest.approx(float(saver.best_model_score))

with pytest.raises(sw.ShardwrightError, match="exists, and is no checkpoint"):
    fitting.save_checkpoint(folder)
with pytest.raises(sw.ShardwrightError, match="folder that all ranks share"):
    fitting.save_checkpoint("memory://bucket/model.ckpt")
with pytest.raises(sw.ShardwrightError, match="load_from_checkpoint"):
    fitting.validate(module, loader(), ckpt_path=folder / f"after_{epochs}.pt")
