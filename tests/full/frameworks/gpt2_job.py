"""FOLDER KIND [CHECKPOINT]: six steps of a GPT-2 with a tied head, `stock` or `sharded`."""

import os
import sys

import torch
import transformers

import shardwright as sw
from examples.with_transformers import language_model, texts

folder, kind, *resume = sys.argv[1:]
args = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    per_device_train_batch_size=6 // int(os.environ.get("WORLD_SIZE", 1)),
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    train_sampling_strategy="sequential",
    learning_rate=0.02,
    adam_epsilon=1e-3,
    weight_decay=0.1,
    max_grad_norm=0.1,
    max_steps=6,
    save_steps=3,
    eval_strategy="steps",
    eval_steps=3,
    # The first checkpoint has the greater loss, so it is the one to be loaded at the end.
    load_best_model_at_end=True,
    metric_for_best_model="loss",
    greater_is_better=True,
    disable_tqdm=True,
)
torch.manual_seed(0)
model, rows = language_model(), texts(72)
trainer_class = transformers.Trainer
if kind == "sharded":
    settings = {"eps": 1e-3, "weight_decay": 0.1, "decoupled_weight_decay": True, "lazy": False}
    rule = sw.TableOptimizer("adam", lr=0.02, **settings)
    sw.shard(model, optimizer=rule, sharding="row_wise", device=args.device)
    trainer_class = sw.TransformersTrainer
trainer = trainer_class(model, args, train_dataset=rows, eval_dataset=rows[:12])
trainer.train(resume_from_checkpoint=resume[0] if resume else None)
trainer.save_model(f"{folder}/best")
