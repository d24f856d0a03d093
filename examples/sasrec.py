"""A SASRec that scores the next item against its whole item table, on synthetic histories.

torchrun --nproc-per-node 2 examples/sasrec.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw

ITEMS, LENGTH, BATCH = 200, 8, 48


class SASRec(nn.Module):
    """Item 0 is padding, at the end of a history."""

    def __init__(self, items: int, length: int, dim: int = 32) -> None:
        super().__init__()
        self.item_embedding = nn.Embedding(items + 1, dim, padding_idx=0)
        self.position_embedding = nn.Embedding(length, dim)
        layer = nn.TransformerEncoderLayer(dim, 2, 2 * dim, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        for table in (self.item_embedding, self.position_embedding):
            table.weight.data.normal_(0, 0.1)
        self.item_embedding.weight.data[0].zero_()

    def forward(self, history: Tensor) -> Tensor:
        """Items [batch, length] give the scores of items 1 and up: [batch, items]."""
        length = history.shape[1]
        hidden = self.item_embedding(history) + self.position_embedding.weight[:length]
        causal = nn.Transformer.generate_square_subsequent_mask(length, history.device)
        hidden = self.encoder(hidden, mask=causal, is_causal=True)
        last = hidden[torch.arange(len(history)), (history > 0).sum(1) - 1]
        return last @ self.item_embedding.weight[1:].transpose(0, 1)


def histories(count: int) -> tuple[Tensor, Tensor]:
    """Runs of consecutive items [count, LENGTH], and the item that follows each [count]."""
    first, lengths = torch.randint(ITEMS, (count,)), torch.randint(1, LENGTH + 1, (count,))
    steps = torch.arange(LENGTH)
    history = (first[:, None] + steps) % ITEMS + 1
    return history * (steps < lengths[:, None]), (first + lengths) % ITEMS + 1


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = SASRec(ITEMS, LENGTH)

    model = sw.shard(model, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.05))
    optimizer = sw.CombinedOptimizer(
        [sw.get_fused_optimizers(model), torch.optim.AdamW(sw.dense_parameters(model))]
    )
    model = DistributedDataParallel(model)

    mine = slice(dist.get_rank(), None, dist.get_world_size())
    for step in range(201):
        history, following = histories(BATCH)
        loss = nn.functional.cross_entropy(model(history[mine]), following[mine] - 1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
