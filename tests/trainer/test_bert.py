"""BERT on the trainer, against unsharded transformers with a plain LAMB."""

import itertools
import json
import sys

import numpy as np
import pytest
import torch
import transformers

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.tasks.bert import hub
from tests.support.commands import plan_without_torch, shardwright, summary
from tests.support.marks import slow
from tests.support.scenario import KINDS
from tests.trainer.bert import assert_as_in_transformers, settings, their_loss
from tests.trainer.training import CPU, train_from_start

BASE = "google-bert/bert-base-uncased"


QUICK = [(1, "table_wise"), (2, "column_wise"), (2, "row_wise")]


@pytest.mark.parametrize(
    ("size", "sharding"),
    [case if case in QUICK else slow(*case) for case in itertools.product([1, 2, 3], KINDS)],
)
def test_matches_transformers(pool, corpus, in_transformers, size, sharding):
    """On 3 ranks, some micro-batches are empty."""
    overrides = settings(corpus, f"planner.sharding={sharding}", "train.accumulation_steps=2")
    results = pool.run(size, train_from_start, [*overrides, "optim.tables.dense_rows=10"])
    assert_as_in_transformers(results[-1], in_transformers)


@pytest.mark.parametrize(
    "narrow",
    [
        slow("train.precision=bf16"),
        slow("train.precision=fp16"),
        "train.precision=bf16 train.dense_precision=bf16 train.table_precision=bf16",
    ],
)
def test_narrow_types_follow_fp32(pool, corpus, in_transformers, narrow):
    overrides = settings(corpus, "planner.sharding=row_wise", *narrow.split())
    _, losses, _, _ = pool.run(2, train_from_start, overrides)[0]
    assert losses != pytest.approx(in_transformers[1], abs=1e-5)  # as near as fp32 comes
    assert losses == pytest.approx(in_transformers[1], abs=0.15)


def first_loss(rank, size, overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    shards = trainer.model.get_input_embeddings().weight.table.shards
    assert [place.height for place in shards] == [15261]
    return trainer.step(1)[0], trainer.task.batch(trainer.sampler.batch(0)[1], 0)


@pytest.mark.slow
def test_pretrained_base_has_transformers_own_loss(pool, tmp_path):
    try:
        hub.model_file(BASE, "model.safetensors")
    except sw.ShardwrightError as error:
        pytest.skip(str(error))
    (tmp_path / "a.txt").write_text(
        "The cat sat on the mat.\nThen it slept.\n\nParis is in France. " * 5
    )
    overrides = [f"model.pretrained={BASE}", "model.dropout=0", "planner.sharding=row_wise"]
    loss, batch = pool.run(2, first_loss, settings(tmp_path / "a.txt", *overrides))[0]
    pool.close()  # each worker holds gigabytes
    with torch.no_grad():
        theirs = their_loss(transformers.BertForPreTraining.from_pretrained(BASE).eval(), batch)
    assert loss == pytest.approx(theirs.item(), abs=1e-5)


def test_the_trainer_masks_each_epoch_anew(corpus):
    trainer, _ = build_trainer(
        load_config(settings(corpus, "train.shuffle=false")), Communicator(CPU)
    )
    (first,), _ = trainer.batches(1)
    (second,), _ = trainer.batches(1 + trainer.sampler.steps_per_epoch)
    assert first.masked.tolist() != second.masked.tolist()


def test_accuracies_are_shares_of_masked_tokens_and_of_rows(corpus):
    trainer, _ = build_trainer(load_config(settings(corpus)), Communicator(CPU))
    batch = trainer.task.batch(np.arange(20), 0)
    commonest = batch.targets.mode().values

    def constant_model(*inputs):
        words = torch.eye(75)[commonest].expand(len(batch.targets), -1)
        return words, torch.tensor([0.0, 1.0]).expand(20, -1)

    scores = trainer.task.evaluate(constant_model, [batch])
    assert scores["accuracy"] == pytest.approx((batch.targets == commonest).double().mean().item())
    assert scores["next_sentence_accuracy"] == pytest.approx(batch.unrelated.sum().item() / 20)


@pytest.mark.slow
def test_a_tokenizer_that_does_not_fit_is_refused(corpus, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 6}))
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc"])
    )
    with pytest.raises(sw.ShardwrightError, match=r"does not fit the model: it has 8 tokens, .* 6"):
        load_task_spec(load_config(settings(corpus, f"model.pretrained={tmp_path}")))


def test_the_dry_run_counts_the_real_parameters_without_torch(corpus):
    config = load_config(settings(corpus))
    model = build_trainer(config, Communicator(CPU))[0].model
    assert load_task_spec(config).dense.parameters == sum(
        p.numel() for p in sw.dense_parameters(model)
    )
    shown = plan_without_torch(*settings(corpus))
    assert "word_embeddings" in shown.stdout


def test_without_the_extra_the_install_command_is_given(corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(sw.ShardwrightError, match="pip install"):
        load_task_spec(load_config(settings(corpus)))


def test_a_run_stops_at_its_target(corpus, tmp_path):
    overrides = settings(corpus, "train.max_steps=200", "train.target=0.01", f"run_dir={tmp_path}")
    done = shardwright("train", *overrides)
    result = summary(tmp_path)
    assert result["steps"] < 200 and result["eval"]["accuracy"] >= 0.01
    assert result["target"]["seconds_to_reach"] > 0 and "was reached in" in done.stdout
    assert done.stderr == ""
