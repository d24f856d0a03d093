"""A plain PyTorch two-tower model on MovieLens ratings. The two marked lines shard it.

python examples/two_tower.py ratings.csv                       # unsharded
torchrun --nproc-per-node 2 examples/two_tower.py ratings.csv  # the same losses
"""

import csv
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw

BATCH = 600


class TwoTower(nn.Module):
    def __init__(self, users: int, movies: int) -> None:
        super().__init__()
        self.user = nn.Sequential(nn.Embedding(users, 16), nn.Linear(16, 16))
        self.movie = nn.Sequential(nn.Embedding(movies, 16), nn.Linear(16, 16))
        for tower in (self.user, self.movie):
            nn.init.normal_(tower[0].weight, std=0.05)

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> torch.Tensor:
        return (self.user(users) * self.movie(movies)).sum(1)


def read_ratings(path: str) -> torch.Tensor:
    """A row for each rating: user, movie, and whether it got four stars or more."""
    with open(path, newline="") as file:
        rows = csv.DictReader(file)
        return torch.tensor(
            [[int(r["userId"]), int(r["movieId"]), float(r["rating"]) >= 4] for r in rows]
        )


def main() -> None:
    torch.manual_seed(0)
    ratings = read_ratings(sys.argv[1])
    ratings = ratings[torch.randperm(len(ratings))]
    model: nn.Module = TwoTower(int(ratings[:, 0].max()) + 1, int(ratings[:, 1].max()) + 1)
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        model = sw.shard(model, optimizer=sw.TableOptimizer("adagrad", lr=0.1, eps=1e-3))  # 1
        dense = torch.optim.Adagrad(sw.dense_parameters(model), lr=0.1, eps=1e-3)
        optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])  # 2
        model = nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-3)

    for step, batch in enumerate(ratings.split(BATCH), 1):
        users, movies, liked = batch[rank::ranks].unbind(1)
        errors = nn.functional.binary_cross_entropy_with_logits(
            model(users, movies), liked.float(), reduction="sum"
        )
        loss = errors / len(batch)
        (loss * ranks).backward()  # gradients are averaged over ranks
        optimizer.step()
        optimizer.zero_grad()
        if step % 40 == 0:
            total = loss.detach()
            if ranks > 1:
                dist.all_reduce(total)
            if rank == 0:
                print(f"step {step} loss {total:.5f}")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
