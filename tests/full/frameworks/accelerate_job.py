"""FOLDER EPOCHS: trains epoch number EPOCHS with accumulation and clipping, from the last state."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import shardwright as sw
from tests.full.frameworks import common

folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
accelerator = sw.Accelerator(
    cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False
)
model = sw.shard(common.Net(), optimizer=common.RULE, device=accelerator.device)
optimizer = common.optimizer_of(model)
loader = DataLoader(common.rows(), common.BATCH // accelerator.num_processes // 2)
plain = torch.nn.Linear(1, 1)  # has no table, so Accelerate saves it
model, optimizer, loader, scheduler, plain = accelerator.prepare(
    model, optimizer, loader, common.schedule(optimizer), plain
)
if epochs == 1:
    torch.nn.init.constant_(plain.module.bias, 7)
else:
    accelerator.load_state(folder / "saved")
assert plain.module.bias == 7

for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(*batch))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), common.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            accelerator.save_state(folder / "saved")
accelerator.save_model(model, folder / f"after_{epochs}")
accelerator.wait_for_everyone()
