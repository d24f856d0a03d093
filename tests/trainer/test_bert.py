"""BERT on the trainer, against unsharded transformers with a plain LAMB."""

import itertools
import json
import random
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
from shardwright.trainer.data.text.tokenizing import tokenize
from shardwright.trainer.tasks.bert import hub
from tests.support.commands import call, shardwright, summary
from tests.support.reference import Lamb, assert_same_state
from tests.support.scenario import KINDS

CPU = torch.device("cpu")
BASE = "google-bert/bert-base-uncased"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Short documents, so that samples differ in length and in masked tokens."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdeé", k=rng.randint(1, 5))) for _ in range(60)]
    documents = [
        "\n".join(
            " ".join(rng.choices(words, k=rng.randint(1, 20))) for _ in range(rng.randint(1, 3))
        )
        for _ in range(30)
    ]
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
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


def train(rank, size, overrides):
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    start = sw.full_state_dict(trainer.model)
    losses = [trainer.step(step)[0] for step in range(1, 6)]
    return start, losses, sw.full_state_dict(trainer.model), trainer.evaluate()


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


@pytest.fixture(scope="module")
def expected(corpus):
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


QUICK = [(1, "table_wise"), (2, "column_wise"), (2, "row_wise")]


@pytest.mark.parametrize(
    ("size", "sharding"),
    [
        case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow)
        for case in itertools.product([1, 2, 3], KINDS)
    ],
)
def test_matches_transformers(pool, corpus, expected, size, sharding):
    """On 3 ranks, some micro-batches are empty."""
    overrides = settings(corpus, f"planner.sharding={sharding}", "train.accumulation_steps=2")
    start, losses, final, scores = pool.run(
        size, train, [*overrides, "optim.tables.dense_rows=10"]
    )[-1]
    assert_same_state(start, expected[0], atol=0)
    assert losses == pytest.approx(expected[1], abs=1e-5)
    assert_same_state(final, expected[2])
    assert scores["loss"] + scores["next_sentence_loss"] == pytest.approx(expected[3], abs=1e-5)


@pytest.mark.parametrize(
    "narrow",
    [
        pytest.param("train.precision=bf16", marks=pytest.mark.slow),
        pytest.param("train.precision=fp16", marks=pytest.mark.slow),
        "train.precision=bf16 train.dense_precision=bf16 train.table_precision=bf16",
    ],
)
def test_narrow_types_follow_fp32(pool, corpus, expected, narrow):
    losses = pool.run(2, train, settings(corpus, "planner.sharding=row_wise", *narrow.split()))[0][
        1
    ]
    assert losses != pytest.approx(expected[1], abs=1e-5)  # as near as fp32 comes
    assert losses == pytest.approx(expected[1], abs=0.15)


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


def test_masking_depends_on_seed_epoch_and_sample_only(corpus):
    data = load_task_spec(load_config(settings(corpus))).data
    rows = np.arange(data.train_rows)
    whole, width = data.take(rows, 3), 24
    for row in (0, 7, len(rows) - 1):
        alone = data.take(rows[row : row + 1], 3)
        assert alone.tokens[0].tolist() == whole.tokens[row, : whole.lengths[row]].tolist()
        assert alone.targets.tolist() == whole.targets[whole.masked // width == row].tolist()
    assert data.take(rows, 4).masked.tolist() != whole.masked.tolist()
    assert not set(whole.targets) & set(data.special.values())
    assert len(whole.masked) / (whole.lengths - 3).sum() == pytest.approx(0.15, abs=0.02)
    assert 0.65 < (whole.tokens.ravel()[whole.masked] == data.special["mask"]).mean() < 0.95
    assert 0.3 < whole.unrelated.mean() < 0.7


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


def prepare(folder, content):
    folder.mkdir()
    (folder / "text").write_bytes(content)
    request = {"train_files": 1, "eval_files": 0, "eval_fraction": 0.1}
    tokenize(request | {"tokenizer": None, "vocabulary_size": 75}, [folder / "text"], folder)
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "text"}


def test_ordinary_text_gives_the_same_tokens_every_time(corpus, tmp_path):
    clean = corpus.read_bytes()
    saved_on_windows = b"\xef\xbb\xbf" + clean.replace(b"\n\n", b"\n \t\n\n").replace(
        b"\n", b"\r\n"
    )
    assert prepare(tmp_path / "a", clean) == prepare(tmp_path / "b", saved_on_windows)
    assert len((tmp_path / "a/documents.bin").read_bytes()) // 8 in (31, 32)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "the corpus is empty"),
        (b"fine\nno\0text", "line 2: not text"),
    ],
)
def test_bad_text(content, message, tmp_path):
    with pytest.raises(sw.ShardwrightError, match=message):
        prepare(tmp_path / "a", content)


@pytest.mark.slow
def test_a_tokenizer_that_does_not_fit(corpus, tmp_path):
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
    script = "import sys; from shardwright.launch import plan; plan.main(sys.argv[1:]); "
    shown = call(
        sys.executable, "-c", script + "assert 'torch' not in sys.modules", *settings(corpus)
    )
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
