"""A plain transformers and DDP loop, on the model and text that the overrides describe.

It uses fused AdamW, which is cheaper than LAMB, and builds its batches beforehand.
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import BertConfig, BertForPreTraining

from benchmarks.peer_log import PeerLog
from shardwright.conf.compose import load_config
from shardwright.trainer.data.sampler import Sampler, part
from shardwright.trainer.tasks.bert.spec import bert_spec


def main() -> None:
    config = load_config(sys.argv[1:])
    dist.init_process_group("gloo")
    spec = bert_spec(config)
    model = DistributedDataParallel(BertForPreTraining(BertConfig(**spec.architecture)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    order = Sampler(spec.train_rows, config.train.batch_size, config.seed, shuffle=True)
    batches = []
    for step in range(config.train.max_steps):
        rows = part(order.batch(step)[1], dist.get_rank(), dist.get_world_size())
        tokens, segments, lengths, masked, targets, unrelated = map(
            torch.from_numpy, spec.data.take(rows, 0)
        )
        labels = torch.full_like(tokens, -100)
        labels.view(-1)[masked] = targets
        inputs = tokens, torch.arange(tokens.shape[1]) < lengths[:, None], segments
        batches.append((inputs, {"labels": labels, "next_sentence_label": unrelated}))

    log = PeerLog(config.run_dir)
    for inputs, answers in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=config.train.precision == "bf16"):
            loss = model(*inputs, **answers).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log.step(loss)
    log.finish()


if __name__ == "__main__":
    main()
