"""A small GPT-2, whose output layer is tied to its token table, under the Trainer of transformers.

torchrun --nproc-per-node 2 examples/with_transformers.py saved  # run it again to resume
"""

import sys
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import shardwright as sw

TOKENS, LENGTH = 100, 12


def language_model() -> transformers.GPT2LMHeadModel:
    sizes = {"vocab_size": TOKENS, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def texts(count: int) -> list[dict[str, torch.Tensor]]:
    """Each counts upwards from a random token."""
    tokens = (torch.randint(TOKENS, (count, 1)) + torch.arange(LENGTH)) % TOKENS
    return [{"input_ids": row, "labels": row} for row in tokens]


def main() -> None:
    folder = sys.argv[1]
    args = transformers.TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        learning_rate=0.01,
        max_steps=60,
        save_steps=20,
        logging_steps=20,
    )
    transformers.set_seed(0)
    rule = sw.TableOptimizer("adam", lr=0.01)
    model = sw.shard(language_model(), optimizer=rule, device=args.device)
    trainer = sw.TransformersTrainer(model, args, train_dataset=texts(1000))
    resume = get_last_checkpoint(folder) if Path(folder).exists() else None
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{folder}/final")  # from_pretrained opens this


if __name__ == "__main__":
    main()
