"""FOLDER EPOCHS: trains up to EPOCHS with accumulation and clipping, from the last checkpoint.

The second epoch is compiled.
"""

import os
import sys

import transformers

import shardwright as sw
from tests.support import ranker


class Model(ranker.Ranker):
    def forward(self, users, tags, labels):
        return {"loss": super().forward(users, tags, labels)}


class Trainer(sw.TransformersTrainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = ranker.schedule(self.optimizer)


folder, epochs = sys.argv[1], int(sys.argv[2])
args = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    per_device_train_batch_size=ranker.BATCH // int(os.environ["WORLD_SIZE"]) // 2,
    gradient_accumulation_steps=2,
    train_sampling_strategy="sequential",
    learning_rate=ranker.ADAM["lr"],
    adam_epsilon=ranker.ADAM["eps"],
    max_grad_norm=ranker.CLIP,
    num_train_epochs=epochs,
    torch_compile_backend="aot_eager" if epochs == 2 else None,
    disable_tqdm=True,
)
model = sw.shard(Model(dynamic=True), optimizer=ranker.RULES, device=args.device)
rows = [dict(zip(("users", "tags", "labels"), row, strict=True)) for row in ranker.rows()]
trainer = Trainer(model, args, train_dataset=rows)
trainer.train(resume_from_checkpoint=epochs > 1)
trainer.save_model(f"{folder}/after_{epochs}")
