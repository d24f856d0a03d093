"""A click model under Accelerate.

torchrun --nproc-per-node 2 examples/with_accelerate.py saved  # run it again to go on training
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwright as sw


def main() -> None:
    folder = sys.argv[1]
    accelerator = sw.Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    ids = torch.randint(1000, (4000, 3))
    loader = DataLoader(TensorDataset(ids, (ids.sum(1) > 1500).float()), batch_size=50)
    model = nn.Sequential(nn.EmbeddingBag(1000, 16), nn.Linear(16, 1))

    rule = sw.TableOptimizer("rowwise_adagrad", lr=0.2)
    model = sw.shard(model, optimizer=rule, device=accelerator.device)
    dense = torch.optim.Adam(sw.dense_parameters(model), lr=0.01)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if Path(folder).exists():
        accelerator.load_state(folder)

    for epoch in range(3):
        for ids, clicked in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids).squeeze(1), clicked)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch} loss {loss.item():.4f}")
        accelerator.save_state(folder)
    accelerator.end_training()


if __name__ == "__main__":
    main()
