"""Matrix factorisation of MovieLens ratings, with biases and an L2 term on whole tables.

torchrun --nproc-per-node 2 examples/matrix_factorisation.py ratings.csv
"""

import csv
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw

BATCH = 1200


class MatrixFactorisation(nn.Module):
    def __init__(self, users: int, items: int, dim: int = 16, l2: float = 1e-4) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(users, dim), nn.Embedding(items, dim)
        self.user_bias, self.item_bias = nn.Embedding(users, 1), nn.Embedding(items, 1)
        self.mean = nn.Parameter(torch.tensor(3.5))
        self.l2 = l2
        nn.init.normal_(self.user.weight, std=0.05)
        nn.init.normal_(self.item.weight, std=0.05)
        nn.init.zeros_(self.user_bias.weight)
        nn.init.zeros_(self.item_bias.weight)

    def forward(self, users: Tensor, items: Tensor, ratings: Tensor) -> Tensor:
        bias = self.mean + self.user_bias(users).squeeze(1) + self.item_bias(items).squeeze(1)
        predicted = bias + (self.user(users) * self.item(items)).sum(1)
        penalty = self.user.weight.pow(2).sum() + self.item.weight.norm(2) ** 2
        return nn.functional.mse_loss(predicted, ratings) + self.l2 * penalty


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with open(sys.argv[1], newline="") as file:
        rows = [[r["userId"], r["movieId"], r["rating"]] for r in csv.DictReader(file)]
    users, items, ratings = torch.tensor([list(map(float, row)) for row in rows]).unbind(1)
    users, items = (ids.unique(return_inverse=True)[1] for ids in (users, items))
    model = MatrixFactorisation(int(users.max()) + 1, int(items.max()) + 1)

    model = sw.shard(model, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.1))
    optimizer = sw.CombinedOptimizer(
        [sw.get_fused_optimizers(model), torch.optim.AdamW(sw.dense_parameters(model))]
    )
    model = DistributedDataParallel(model)

    for step in range(81):
        mine = torch.randint(len(ratings), (BATCH,))[dist.get_rank() :: dist.get_world_size()]
        loss = model(users[mine], items[mine], ratings[mine])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 40 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
