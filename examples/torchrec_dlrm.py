"""TorchRec's DLRM without DistributedModelParallel, and so with accumulation and clipping.

torchrun --nproc-per-node 2 examples/torchrec_dlrm.py
"""

import torch
import torch.distributed as dist
import torchrec
from torch.nn.parallel import DistributedDataParallel
from torchrec.models.dlrm import DLRM

import shardwright as sw

ROWS = {"user": 100_000, "item": 50, "country": 20}


def random_batch(size: int) -> tuple[torch.Tensor, torchrec.KeyedJaggedTensor, torch.Tensor]:
    """Even items get clicked."""
    ids = {name: torch.randint(rows, (size,)) for name, rows in ROWS.items()}
    lengths = torch.ones(len(ROWS) * size, dtype=torch.int64)
    sparse = torchrec.KeyedJaggedTensor(list(ids), torch.cat(list(ids.values())), lengths=lengths)
    return torch.rand(size, 4), sparse, (ids["item"] % 2 == 0).float()


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    tables = [torchrec.EmbeddingBagConfig(rows, 16, name) for name, rows in ROWS.items()]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    dlrm = DLRM(bags, 4, dense_arch_layer_sizes=[32, 16], over_arch_layer_sizes=[32, 1])

    # In place of apply_optimizer_in_backward, DistributedModelParallel and model.fused_optimizer:
    sw.shard(dlrm, optimizer=sw.TableOptimizer("rowwise_adagrad", lr=0.1))
    model = DistributedDataParallel(dlrm)
    dense = torch.optim.Adam(sw.dense_parameters(model), lr=0.01)
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])

    def loss_of_a_batch() -> torch.Tensor:
        numeric, sparse, labels = random_batch(64)
        logits = model(numeric, sparse).squeeze(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)

    for step in range(1, 41):
        with model.no_sync():
            (loss_of_a_batch() / 2).backward()
        loss = loss_of_a_batch()
        (loss / 2).backward()
        sw.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, 20, 40) and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.5f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
