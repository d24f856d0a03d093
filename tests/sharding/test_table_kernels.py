"""The C kernels for tables equal plain PyTorch, at every width that has code of its own."""

import copy
import math
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import shardwright as sw
from shardwright.planner.plan import ShardPlan, TablePlan
from shardwright.sharding import extension
from shardwright.sharding.optim import moving_rows
from shardwright.sharding.tables.init import Distribution, draw_rows
from tests.support import reference

pytestmark = pytest.mark.skipif(
    extension.load(extension.TABLES) is None, reason="they are not built, or need another CPU"
)

WIDTHS = (16, 32, 64, 128, 7, 255)  # the first four have their own code, and the last all strips
SAMPLES, ROWS, HOT_ROW, STEPS = 48, 150, 5, 3
SETTINGS = {
    "sgd": {"lr": 0.05},
    "adagrad": {"lr": 0.05, "eps": 1e-2},
    "rowwise_adagrad": {"lr": 0.05, "eps": 1e-2},
}


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls of `pool` and `update`, by name and number of threads."""
    calls, call = Counter(), extension.call

    def counting(module, name, *arguments):
        if module == extension.TABLES and name in ("pool", "update"):
            calls[name, arguments[-1]] += 1
        call(module, name, *arguments)

    monkeypatch.setattr(extension, "call", counting)
    return calls


def random_batch(features, weighted, empty_feature):
    """A third of the ids are the hot row. Each feature's first and last bags are empty."""
    lengths = torch.randint(0, 6, (len(features), SAMPLES))
    lengths[:, [0, -1]] = 0
    if empty_feature:
        lengths[features.index(empty_feature)] = 0
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    ids[::3] = HOT_ROW
    ids[1], ids[-1] = 0, ROWS - 1
    weights = torch.randint(-8, 9, ids.shape) / 8 if weighted else None
    return sw.JaggedBatch(features, ids, lengths.flatten(), weights)


@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("optimizer", SETTINGS)
@pytest.mark.parametrize("widths", [*((width,) for width in WIDTHS), WIDTHS], ids=str)
def test_steps_equal_plain_pytorch(kernel_calls, threads, widths, optimizer, weighted):
    """Threads divide the tables among them, so each width has two. Two features share one."""
    torch.manual_seed(0)
    tables = []
    for width in widths:
        features = [f"first{width}", f"second{width}"]
        tables.append(
            sw.TableConfig(f"shared{width}", ROWS, width, features=features, init_std=0.1)
        )
        tables.append(sw.TableConfig(f"own{width}", ROWS, width, init_std=0.1))
    plain = sw.EmbeddingBagCollection(tables)
    settings = SETTINGS[optimizer]
    model = sw.shard(
        copy.deepcopy(plain),
        optimizer=sw.TableOptimizer(optimizer, **settings),
        sharding="table_wise",
    )
    ours = sw.get_fused_optimizers(model)
    theirs = reference.table_optimizer(plain.parameters(), optimizer, settings)

    # In the later steps, one feature of a shared table has no ids, and then a whole table.
    for empty_feature in (None, f"first{widths[0]}", f"own{widths[0]}"):
        batch = random_batch(plain.feature_names, weighted, empty_feature)
        actual, expected = model(batch), plain(batch)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
        # Gradients and weights are eighths, so a row's gradient is exact in any order of summing.
        gradient = torch.randint(-8, 9, expected.shape) / 8
        for output, stepper in ((actual, ours), (expected, theirs)):
            output.backward(gradient)
            stepper.step()
            stepper.zero_grad()
        reference.assert_same_state(sw.full_state_dict(model), plain.state_dict(), atol=1e-6)

    assert kernel_calls == {("pool", threads): STEPS, ("update", threads): STEPS}


RULES = [
    ("sgd", {"lr": 0.05, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2}),
    ("sgd", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("adagrad", {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1, "lr_decay": 0.5}),
    ("rowwise_adagrad", {"lr": 0.05, "eps": 1e-2}),
    ("rowwise_adagrad", {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1}),
    ("adam", {"lr": 0.05, "eps": 1e-2}),
    ("adam", {"lr": 0.05, "eps": 1e-2, "lazy": False, "weight_decay": 0.1}),
    ("lamb", {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1}),
    ("lamb", {"lr": 0.05, "eps": 1e-2, "lazy": False}),
]


@pytest.mark.parametrize(("passes", "norm_type"), [(1, None), (3, 2), (2, 1.5), (17, math.inf)])
@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_every_rule_runs_in_c(monkeypatch, name, settings, passes, norm_type):
    """Every other pass has weights. With 17, the first 16 are added to a dense buffer."""
    monkeypatch.delattr(moving_rows, "blocks_of")  # through which torch's ops would update
    torch.manual_seed(0)
    plain = sw.EmbeddingBagCollection(
        [sw.TableConfig(f"t{width}", 20 * ROWS, width, init_std=0.1) for width in (16, 27)]
    )
    model = sw.shard(copy.deepcopy(plain), optimizer=sw.TableOptimizer(name, **settings))
    touched = {}
    optimizers = (
        sw.get_fused_optimizers(model),
        reference.table_optimizer(plain.parameters(), name, settings, touched),
    )
    for _ in range(STEPS):
        batches = [random_batch(plain.feature_names, n % 2, None) for n in range(passes)]
        for batch in batches:
            batch.values().mul_(19)  # so that the sort takes more than one round
            gradient = torch.randint(-8, 9, (SAMPLES, 16 + 27)) / 8
            model(batch).backward(gradient)
            plain(batch).backward(gradient)
        for key in plain.feature_names:
            ids = torch.cat([batch[key].values() for batch in batches])
            touched[plain.bag(key).weight] = ids.unique()
        if norm_type:
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 3, norm_type)
            assert expected > 3
            actual = sw.clip_grad_norm_(model, 3, norm_type)
            torch.testing.assert_close(actual, expected, atol=0, rtol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    reference.assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("kernel", ["auto", "fbgemm", "portable"])
def test_tables_with_their_own_rules_and_rates_beside_a_frozen_one(kernel):
    """A table's state then lies at another offset than its weights, in buffers that all share."""
    torch.manual_seed(0)
    rules = [
        (name, SETTINGS[name] | {"lr": rate}) for name in SETTINGS for rate in (0.05, 0.05, 0.2)
    ]
    names = [f"t{number}" for number in range(len(rules) + 1)]
    plain = sw.EmbeddingBagCollection(
        [sw.TableConfig(name, ROWS, (16, 7)[number % 2]) for number, name in enumerate(names)]
    )
    plain.bag("t0").weight.requires_grad_(False)
    by_table = dict(zip(names[1:], rules, strict=True))
    ours = {table: sw.TableOptimizer(name, **own) for table, (name, own) in by_table.items()}
    model = sw.shard(copy.deepcopy(plain), optimizer=ours, kernel=kernel)
    optimizers = [sw.get_fused_optimizers(model)]
    for table, rule in by_table.items():
        optimizers.append(reference.table_optimizer([plain.bag(table).weight], *rule))
    for _ in range(STEPS):
        batch = random_batch(names, weighted=False, empty_feature=None)
        gradient = torch.randint(-8, 9, plain(batch).shape) / 8
        model(batch).backward(gradient)
        plain(batch).backward(gradient)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    reference.assert_same_state(sw.full_state_dict(model), plain.state_dict(), atol=1e-5)


def test_a_gradient_of_zeros_that_have_no_memory():
    """The backward of `sgn` gives one."""
    bags = sw.EmbeddingBagCollection([sw.TableConfig("t", 8, 4)])
    sw.shard(bags, optimizer=sw.TableOptimizer("sgd", lr=1))
    before = sw.full_state_dict(bags)["tables.t.weight"]
    ids = torch.arange(8)
    bags(sw.JaggedBatch(["t"], ids, torch.ones_like(ids))).sgn().sum().backward()
    sw.get_fused_optimizers(bags).step()
    assert torch.equal(sw.full_state_dict(bags)["tables.t.weight"], before)


def copy_after_steps(rank, size, obstacle):
    """Something keeps rank 0 from the C kernels. Returns this rank's copy of a replicated table."""
    torch.manual_seed(0)
    bags = sw.EmbeddingBagCollection([sw.TableConfig(name, ROWS, 16) for name in ("own", "copied")])
    if obstacle == "a bf16 shard":
        bags.bag("own").bfloat16()
    whole = [ShardPlan(owner, (0, ROWS), (0, 16)) for owner in range(size)]
    own = TablePlan("own", ROWS, 16, "table_wise", (whole[0],))
    plan = sw.Plan(size, (own, TablePlan("copied", ROWS, 16, "replicated", tuple(whole))))
    unbuilt = obstacle == "no extension" and rank == 0
    with (
        mock.patch.object(extension, "load", return_value=None) if unbuilt else nullcontext(),
        pytest.warns(match="rank 0 lacks the C kernels") if unbuilt else nullcontext(),
    ):
        sw.shard(bags, optimizer=sw.TableOptimizer("adam", lr=0.05), plan=plan)
    optimizer = sw.get_fused_optimizers(bags)
    torch.manual_seed(rank)
    for _ in range(STEPS):
        bags(random_batch(bags.feature_names, False, None)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    (shard,) = bags.bag("copied").weight.table.local_shards
    return shard.weight.tolist()


@pytest.mark.parametrize("obstacle", ["a bf16 shard", "no extension"])
def test_copies_keep_equal_bits_where_one_rank_cannot_use_the_kernels(pool, obstacle):
    first, second = pool.run(2, copy_after_steps, obstacle)
    assert first == second


@pytest.mark.parametrize("dim", [1, 7, 128])
def test_first_values_are_the_same_without_compiled_code(dim, monkeypatch):
    def draw():
        blocks = draw_rows(Distribution("uniform", -0.3, 0.7), 2**63 + 5, (3, 20_001), dim)
        return torch.cat([block for _, block in blocks])

    quick = draw()
    monkeypatch.setattr(extension, "load", lambda module: None)
    assert torch.equal(quick, draw())
