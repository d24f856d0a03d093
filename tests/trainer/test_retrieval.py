"""The retrieval models on the trainer, against plain PyTorch and a brute-force ranking."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.interactions.files import HELD_OUT
from shardwright.trainer.tasks.retrieval.batches import NO_HISTORIES, model_inputs
from shardwright.trainer.tasks.retrieval.networks import CausalEncoder
from tests.support import interactions
from tests.support.commands import plan_without_torch
from tests.support.interactions import FEATURES, as_lists, walks, write_log
from tests.support.marks import slow
from tests.support.reference import RowwiseAdagrad, assert_same_state
from tests.trainer.on_device import losses_and_scores
from tests.trainer.training import CPU, train_from_start

MODELS = {
    "two_tower": ["two_tower", "model.hidden=[6]", "model.negatives=5", "model.id_dropout=0.5"],
    "full": ["sasrec", "model.dropout=0", "model.negatives=all"],
    "sampled": ["sasrec", "model.dropout=0", "model.negatives=5"],
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log") / "log.csv", walks())


def settings(log, model, *more):
    small = ["model.dim=8", "model.history=5", "model.init_std=0.3", "train.batch_size=7"]
    optim = ["optim.tables.lr=0.05", "optim.dense.lr=0.002", "optim.schedule.decay=constant"]
    optim += ["optim.tables.name=rowwise_adagrad", "optim.dense.eps=1e-3", "optim.tables.eps=1e-3"]
    optim += ["optim.schedule.warmup_steps=0"]
    return interactions.settings(log, *MODELS[model], *FEATURES, *small, *optim, *more)


def plain_loss(model, batch):
    queries, candidates = model(batch.inputs)
    if batch.log_chances is None:
        return F.cross_entropy(queries @ model.item_table.T, batch.targets)
    pool = batch.inputs.ids["item"].values()[-len(candidates) :][len(queries) :]
    assert len(set(pool.tolist())) == len(pool)
    logits = queries @ candidates[len(queries) :].T - batch.log_chances[len(queries) :]
    return F.cross_entropy(logits, (pool == batch.targets[:, None]).nonzero()[:, 1])


@torch.no_grad()
def brute_force_scores(model, task, spec):
    log = spec.log
    queries = model.eval()(
        task.batch(np.arange(spec.eval_rows) + spec.train_rows, 0).inputs
    ).queries
    items = np.arange(log.meta.items.count)
    scores = queries @ model(model_inputs(log, spec.model, NO_HISTORIES, items)).candidates.T
    seen = as_lists(log.items_before(spec.audience.users, HELD_OUT))
    places = []
    for user, row, known in zip(spec.audience.users, scores.tolist(), seen, strict=True):
        ranked = sorted(set(items) - set(known), key=lambda item, row=row: (-row[item], item))
        wanted = log.events[log.starts(HELD_OUT)[user]]
        places.append(ranked.index(wanted) if wanted >= 0 else math.inf)
    result = {"rows": len(places), "loss": None, "auc": None}
    for k in (10, 20):
        result[f"recall@{k}"] = np.mean([place < k for place in places])
        result[f"ndcg@{k}"] = np.mean([(place < k) / math.log2(place + 2) for place in places])
    return result


@pytest.fixture(scope="module", params=MODELS)
def expected(request, log):
    config = load_config(settings(log, request.param))
    spec = load_task_spec(config)
    trainer, _ = build_trainer(config, Communicator(CPU), spec)
    torch.manual_seed(0)
    model = trainer.task.build_model("cpu")
    start = sw.full_state_dict(trainer.model)
    model.load_state_dict(start)
    tables = {p for name, p in model.named_parameters() if ".tables." in name}
    dense = [p for p in model.parameters() if p not in tables]
    assert spec.dense.parameters == sum(p.numel() for p in dense)
    optimizers = RowwiseAdagrad(list(tables), 0.05, 1e-3), torch.optim.Adam(dense, 0.002, eps=1e-3)
    losses = []
    for step in range(5):
        loss = plain_loss(model, trainer.task.batch(*trainer.sampler.batch(step)[::-1]))
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    final = copy.deepcopy(model.state_dict())
    return request.param, start, losses, final, brute_force_scores(model, trainer.task, spec)


def assert_as_expected(result, expected):
    start, losses, final, scores = result
    assert_same_state(start, expected[1], atol=0)
    assert losses == pytest.approx(expected[2], abs=1e-5)
    assert_same_state(final, expected[3])
    assert scores == pytest.approx(expected[4]) and 0 < scores["recall@10"] < 1


@pytest.mark.parametrize(
    ("size", "keys"),
    [
        (1, ""),
        (2, "planner.sharding=table_wise"),
        slow(2, "planner.sharding=replicated train.accumulation_steps=2"),
        slow(2, "planner.sharding=row_wise train.fsdp=true"),
        slow(3, "planner.sharding=row_wise train.accumulation_steps=3"),  # some passes are empty
        slow(3, "planner.sharding=column_wise"),
        slow(4, "planner.sharding=grid train.accumulation_steps=2"),
        slow(4, "planner.sharding=row_wise cluster.replicas=2"),
    ],
)
def test_matches_plain_pytorch(pool, log, expected, size, keys):
    results = pool.run(size, train_from_start, settings(log, expected[0], *keys.split()))
    assert_as_expected(results[-1], expected)


def test_matches_between_hosts(pool, log, expected):
    overrides = settings(log, expected[0], "planner.sharding=row_wise")
    assert_as_expected(pool.run(2, train_from_start, overrides, ranks_per_host=1)[0], expected)


def test_matches_with_the_items_on_disk(pool, log, expected, tmp_path):
    overrides = settings(
        log, expected[0], "cluster.disk_per_rank=1GiB", f"cluster.disk_dir={tmp_path}"
    )
    overrides.append("+planner.constraints.item={sharding:row_wise,cache_rows:48}")
    if expected[0] == "full":
        with pytest.raises(sw.ShardwrightError, match="multiplies with all its rows"):
            train_from_start(0, 1, overrides)
    else:
        assert_as_expected(pool.run(2, train_from_start, overrides)[0], expected)


@pytest.mark.slow
def test_matches_on_an_accelerator(device_pool, log, expected):
    overrides = settings(log, expected[0], "planner.sharding=row_wise", "kernel=portable")
    losses, scores = device_pool.run(2, losses_and_scores, overrides)[0]
    assert losses == pytest.approx(expected[2], abs=1e-5) and scores == pytest.approx(expected[4])


def test_narrow_types_follow_fp32(pool, log, expected):
    narrow = [f"train.{key}precision=bf16" for key in ("", "dense_", "table_")]
    overrides = settings(log, expected[0], "planner.sharding=row_wise", *narrow)
    _, losses, _, _ = pool.run(2, train_from_start, overrides)[0]
    assert losses != pytest.approx(expected[2], abs=1e-5)
    assert losses == pytest.approx(expected[2], rel=0.03)


@pytest.mark.parametrize("model", ["two_tower", slow("full")])
def test_no_held_out_item_reaches_training(tmp_path, model):
    """Each user's last item is replaced by a random one, along with that item's features."""
    rows = walks(users=400, items=200, lengths=(4, 8))
    rng = random.Random(1)
    last = {row[0]: number for number, row in enumerate(rows)}
    replaced = list(rows)
    for number in last.values():
        user, _, time, age, _, _ = rows[number]
        _, item, _, _, tags, price = rng.choice(rows)
        replaced[number] = user, item, time, age, tags, price
    keys = ["model.dim=32", "train.batch_size=128", "optim.tables.lr=0.2", "optim.dense.lr=0.01"]
    keys += ["model.init_std=0.05"]
    (_, losses, weights, real), (_, same_losses, same_weights, random_items) = (
        train_from_start(0, 1, settings(write_log(tmp_path / name, each), model, *keys), steps=60)
        for name, each in (("real.csv", rows), ("replaced.csv", replaced))
    )
    assert losses == same_losses
    assert_same_state(weights, same_weights, atol=0)
    assert real["recall@10"] > 0.3 and random_items["recall@10"] == pytest.approx(
        10 / 195, abs=0.03
    )


def test_the_encoder_is_torchs_causal_transformer():
    torch.manual_seed(0)
    ours = CausalEncoder(dim=8, history=6, layers=1, heads=2, dropout=0, init_std=0.3)
    theirs = torch.nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", norm_first=True)
    block = ours.blocks[0]
    theirs.self_attn.in_proj_weight = block.attention_in.weight
    theirs.self_attn.in_proj_bias = block.attention_in.bias
    theirs.self_attn.out_proj = block.attention_out
    theirs.linear1, theirs.linear2 = block.feed_forward_in, block.feed_forward_out
    lengths = [3, 0, 6, 1]
    users, items = torch.randn(4, 8), torch.randn(10, 8)
    expected = []
    for user, sequence in zip(users, items.split(lengths), strict=True):
        if count := len(sequence):
            mask = torch.nn.Transformer.generate_square_subsequent_mask(count)
            inputs = ours.input_norm(sequence + user + ours.positions[:count])
            expected.append(ours.output_norm(theirs(inputs, mask)))
    torch.testing.assert_close(ours(users, items, torch.tensor(lengths)), torch.cat(expected))


@pytest.mark.parametrize("model", ["two_tower", slow("full")])
def test_the_dry_run_needs_no_torch(log, model):
    shown = plan_without_torch(*settings(log, model, "cluster.world_size=2"))
    assert "item_tags" in shown.stdout and "The log has 60 users" in shown.stderr
