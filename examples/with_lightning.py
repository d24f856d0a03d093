"""A click model under Lightning, which starts the two ranks itself.

python examples/with_lightning.py saved  # run it again to resume
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import shardwright as sw


class Ranker(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.EmbeddingBag(1000, 16)
        self.head = nn.Linear(16, 1)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        ids, clicked = batch
        logits = self.head(self.items(ids)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        dense = torch.optim.Adam(sw.dense_parameters(self), lr=0.01)
        return sw.CombinedOptimizer([sw.get_fused_optimizers(self), dense])


def main() -> None:
    lightning.seed_everything(0)
    ids = torch.randint(1000, (4000, 3))
    clicks = TensorDataset(ids, (ids.sum(1) > 1500).float())
    trainer = lightning.Trainer(
        strategy=sw.LightningStrategy(optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.2)),
        devices=2,
        max_epochs=3,
        logger=False,
        callbacks=ModelCheckpoint(sys.argv[1], save_last=True),
    )
    trainer.fit(Ranker(), DataLoader(clicks, batch_size=50), ckpt_path="last")


if __name__ == "__main__":
    main()
