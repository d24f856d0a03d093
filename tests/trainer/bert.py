"""A small BERT on a small corpus, and its five steps in transformers with a plain LAMB."""

import random

import numpy as np
import pytest
import torch
import transformers

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from tests.support.reference import Lamb, assert_same_state
from tests.trainer.training import CPU


def write_corpus(path):
    """Short documents, so that samples differ in length and in masked tokens."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeé", k=rng.randint(1, 5))) for _ in range(60)]
    documents = [
        "\n".join(
            " ".join(rng.choices(words, k=rng.randint(1, 20))) for _ in range(rng.randint(1, 3))
        )
        for _ in range(30)
    ]
    path.write_text("\n\n".join(documents), encoding="utf-8")
    return path


def settings(corpus, *more):
    return [
        "model=bert",
        "data=text",
        f"data.path={corpus}",
        "data.vocabulary_size=75",
        "data.sequence_length=24",
        "train.batch_size=5",
        "train.max_steps=5",
        "optim.schedule.warmup_steps=2",
        *(f"optim.{part}.eps=1e-3" for part in ("dense", "tables")),
        *more,
    ]


def their_loss(model, batch):
    labels = torch.full_like(batch.tokens, -100)
    labels.view(-1)[batch.masked] = batch.targets
    return model(
        batch.tokens,
        batch.attended,
        batch.segments,
        labels=labels,
        next_sentence_label=batch.unrelated,
    ).loss


def train_in_transformers(corpus):
    """The first weights, the losses, the last weights, and the loss on the held-out rows."""
    ours, _ = build_trainer(load_config(settings(corpus)), Communicator(CPU))
    start, model = (
        sw.full_state_dict(ours.model),
        transformers.BertForPreTraining(ours.model.config),
    )
    model.load_state_dict(start)
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight
    exempt = {p for name, p in model.named_parameters() if "bias" in name or "LayerNorm" in name}
    decaying = [p for p in model.parameters() if p not in exempt]
    groups = [{"params": decaying, "weight_decay": 0.01}, {"params": list(exempt)}]
    optimizer, losses = Lamb(groups, lr=0, eps=1e-3), []
    for step, factor in enumerate([1 / 2, 1, 1, 2 / 3, 1 / 3]):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * factor
        loss = their_loss(model, ours.task.batch(*ours.sampler.batch(step)[::-1]))
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        losses.append(loss.item())
    held = ours.task.batch(np.arange(ours.eval_rows) + ours.sampler.rows, 0)
    return start, losses, model.state_dict(), their_loss(model.eval(), held).item()


def assert_as_in_transformers(result, expected):
    """`result` is that of `train_from_start`, and `expected` that of `train_in_transformers`."""
    start, losses, final, scores = result
    assert_same_state(start, expected[0], atol=0)
    assert losses == pytest.approx(expected[1], abs=1e-5)
    assert_same_state(final, expected[2])
    assert scores["loss"] + scores["next_sentence_loss"] == pytest.approx(expected[3], abs=1e-5)
