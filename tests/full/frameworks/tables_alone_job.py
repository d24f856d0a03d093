"""FOLDER FRAMEWORK: a matrix factorisation, which has no dense parameter, equals the plain one.

Each framework then meets what its stock class takes, and a sharded model needs care for.
"""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwright as sw
from tests.support.reference import assert_same_state

STEPS, BATCH, RATE = 5, 4, 0.1
RULE = sw.TableOptimizer("sgd", lr=RATE)


class Factorisation(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(7, 4)
        self.items = nn.Embedding(9, 4)

    def scores(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)

    def forward(self, pairs):
        return {"loss": (self.scores(pairs) - 1).square().mean()}


def under_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Factorisation()

        def training_step(self, batch):
            return self.net(batch)

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self.net.scores(batch)

        def configure_optimizers(self):
            return sw.get_fused_optimizers(self)

    module = Module()
    trainer = lightning.Trainer(
        strategy=sw.LightningStrategy(optimizer=RULE, sharding="row_wise"),
        accelerator="cpu",
        devices=ranks,
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    sampler = torch.utils.data.DistributedSampler(pairs, ranks, rank, shuffle=False)
    trainer.fit(module, DataLoader(pairs, BATCH // ranks, sampler=sampler))

    # Rank 0 has one batch more than rank 1 from each loader.
    sizes = (5, 9)
    predicted = trainer.predict(module, [DataLoader(pairs[:size], 2) for size in sizes])
    for size, batches in zip(sizes, predicted, strict=True):
        torch.testing.assert_close(torch.cat(batches), plain.scores(pairs[rank:size:ranks]))
    return module.net


def under_accelerate():
    accelerator = sw.Accelerator(cpu=True)
    model = sw.shard(Factorisation(), optimizer=RULE)
    loader = DataLoader(pairs, BATCH // ranks)
    model, optimizer, loader = accelerator.prepare(model, sw.get_fused_optimizers(model), loader)
    for batch in loader:
        accelerator.backward(model(batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(sw.ShardwrightError, match="an unsharded run saved it"):
        accelerator.load_state(folder)
    return model


def under_transformers():
    import transformers

    args = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH // ranks,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        num_train_epochs=1,
        save_steps=3,
        save_only_model=True,
        disable_tqdm=True,
    )
    model = sw.shard(Factorisation(), optimizer=RULE, device=args.device)
    rows = [{"pairs": pair} for pair in pairs]
    sw.TransformersTrainer(model, args, train_dataset=rows).train()
    model = sw.shard(Factorisation(), optimizer=RULE, device=args.device)
    sw.TransformersTrainer(model, args, train_dataset=rows).train(str(folder / "checkpoint-3"))

    with pytest.raises(sw.ShardwrightError, match="an unsharded run saved it"):
        sw.TransformersTrainer(model, args, train_dataset=rows).train(str(folder))
    without_tables = torch.optim.SGD(nn.Linear(1, 1).parameters())
    with pytest.raises(sw.ShardwrightError, match="lacks table 'users'"):
        sw.TransformersTrainer(model, args, optimizers=(without_tables, None))
    return model


folder, framework = Path(sys.argv[1]), sys.argv[2]
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
plain = Factorisation()
pairs = torch.randint(7, (STEPS * BATCH, 2))
optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
for batch in pairs.split(BATCH):
    plain(batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()

jobs = {
    "lightning": under_lightning,
    "accelerate": under_accelerate,
    "transformers": under_transformers,
}
assert_same_state(sw.full_state_dict(jobs[framework]()), plain.state_dict())
