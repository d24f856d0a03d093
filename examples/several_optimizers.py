"""A different optimizer for each table and for the dense part, all under one scheduler.

torchrun --nproc-per-node 2 examples/several_optimizers.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(5000, 8)
        self.shop = nn.Embedding(30, 8)
        self.head = nn.Linear(16, 1)

    def forward(self, words: torch.Tensor, shop: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.words(words), self.shop(shop)], 1)).squeeze(1)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    rules = {
        "words": sw.TableOptimizer("rowwise_adagrad", lr=0.1),
        "shop": sw.TableOptimizer("adam", lr=0.2),
    }
    ranker = sw.shard(Ranker(), optimizer=rules, sharding={"words": "row_wise"})
    model = nn.parallel.DistributedDataParallel(ranker)
    dense = sw.Lamb(sw.dense_parameters(model), lr=0.02, weight_decay=0.01)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)

    for step in range(1, 61):
        words, shop = torch.randint(5000, (64, 5)), torch.randint(30, (64,))
        loss = nn.functional.mse_loss(model(words, shop), (shop % 3).float())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step in (1, 30, 60) and dist.get_rank() == 0:
            rates = " ".join(f"{rate:.3f}" for rate in scheduler.get_last_lr())
            print(f"step {step} rates {rates} loss {loss.item():.5f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
