"""FOLDER EPOCHS: trains epoch number EPOCHS with accumulation and clipping, from the last state.

The second epoch is compiled.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import shardwright as sw
from tests.support import ranker

folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
accelerator = sw.Accelerator(
    cpu=True,
    gradient_accumulation_steps=2,
    step_scheduler_with_optimizer=False,
    dynamo_backend="aot_eager" if epochs == 2 else "no",
)
model = sw.shard(ranker.Ranker(dynamic=True), optimizer=ranker.RULES, device=accelerator.device)
optimizer = ranker.optimizer_of(model)
loader = DataLoader(ranker.rows(), ranker.BATCH // accelerator.num_processes // 2)
plain = torch.nn.Linear(1, 1)  # has no table, so Accelerate saves it
model, optimizer, loader, scheduler = accelerator.prepare(
    model, optimizer, loader, ranker.schedule(optimizer)
)
accelerator.prepare_model(plain, evaluation_mode=True)
if epochs == 1:
    torch.nn.init.constant_(plain.bias, 7)
else:
    accelerator.load_state(folder / "saved")
assert plain.bias == 7

for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(*batch))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), ranker.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            accelerator.save_state(folder / "saved")
accelerator.save_model(model, folder / f"after_{epochs}")
accelerator.wait_for_everyone()
