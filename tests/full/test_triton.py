"""The Triton kernels equal PyTorch in Triton's interpreter.

The interpreter takes milliseconds an op, so cases are tiny. It would pass a racy kernel.
"""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from triton.runtime.interpreter import GridExecutor

import shardwright as sw
from shardwright.planner.plan import ShardPlan, TablePlan
from shardwright.sharding.kernels.triton.kernel import TritonKernel
from shardwright.sharding.tables import split_bf16
from tests.sharding.test_optimizers import RULES
from tests.support import reference
from tests.support.scenario import Scenario, Table, check, compare

TABLES = (
    Table(20, 7, features=2),
    Table(3, 1, pooling="mean"),
    Table(9, 12, frozen=True),
)
PLAIN_MODULES = (
    Table(15, 4, module="embedding", padding=1),
    Table(6, 3, module="bag", pooling="mean", padding=0, features=2),
)


@pytest.mark.parametrize(
    ("size", "sharding", "rule", "clip"),
    [
        (1, "table_wise", "sgd with momentum", None),
        (1, "table_wise", "adagrad with decay", None),
        (1, "table_wise", "rowwise", 0.1),
        (1, "table_wise", "sparse adam", None),
        (1, "table_wise", "lamb", 0.1),
        (2, "table_wise", "adam", None),
        (2, "row_wise", "sgd", None),
        (2, "row_wise", "lazy lamb", 0.1),
        (2, "column_wise", "adagrad", None),
        (2, "column_wise", "rowwise", 0.1),
        (2, "column_wise", "rowwise with decay", None),
        (2, "replicated", "nesterov", None),
        (2, "replicated", "lazy lamb", 0.1),
    ],
)
def test_matches_plain_pytorch(pool, size, sharding, rule, clip):
    scenario = Scenario(
        TABLES, *RULES[rule], sharding, kernel="triton", samples=6, longest_bag=3, clip=clip
    )
    assert check(pool, size, scenario) > 1e-3


@pytest.mark.parametrize(("size", "rule"), [(1, "adamw"), (2, "sparse adam")])
def test_plain_modules_with_padding(pool, size, rule):
    scenario = Scenario(PLAIN_MODULES, *RULES[rule], "row_wise", kernel="triton", samples=4)
    assert check(pool, size, scenario) > 1e-3


def compare_with_one_rank_in_triton(rank, size, scenario):
    return compare(rank, size, replace(scenario, kernel=["triton", "auto"][rank]))[1]


@pytest.mark.parametrize(("sharding", "dense_rows"), [("column_wise", 99), ("replicated", 5)])
def test_accumulation_beside_a_rank_with_another_kernel(pool, sharding, dense_rows):
    name, settings = RULES["rowwise"]
    settings = settings | {"dense_rows": dense_rows}
    scenario = Scenario(TABLES[:2], name, settings, sharding, samples=6, micro_batches=2, clip=0.1)
    assert min(pool.run(2, compare_with_one_rank_in_triton, scenario)) > 1e-3


LAZY_RULES = [
    ("sgd", {"lr": 0.2, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.2, "momentum": 0.9, "dampening": 0.1}),
    ("sgd", {"lr": 0.2, "momentum": 0.9, "nesterov": True}),
    ("adagrad", {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.1, "lr_decay": 0.1}),
    ("rowwise_adagrad", {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.1}),
    ("adam", {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.1}),
    ("adam", {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.1, "decoupled_weight_decay": True}),
]


def exact_state(model, optimizer):
    """Weights at full precision, and all optimizer state."""
    state = {}
    for name, weight in model.named_parameters():
        own = {field: tensor.whole() for field, tensor in optimizer.state[weight].items()}
        lower = own.pop("lower_half", None)
        own["weight"] = weight.whole() if lower is None else split_bf16.join(weight.whole(), lower)
        state |= {f"{name}.{field}": tensor for field, tensor in own.items()}
    return state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_launch_applies_each_tables_own_rule(dtype):
    """Beside the rules in torch ops, since PyTorch has no lazy form of most of these."""
    torch.manual_seed(0)
    names = [f"t{number}" for number in range(len(LAZY_RULES))]
    rules = {
        name: sw.TableOptimizer(rule, lazy=True, **settings)
        for name, (rule, settings) in zip(names, LAZY_RULES, strict=True)
    }
    tables = [sw.TableConfig(n, 6, 8 * (1 + i % 2), init_std=0.3) for i, n in enumerate(names)]
    plain = sw.EmbeddingBagCollection(tables, dtype=dtype)
    models = [sw.shard(copy.deepcopy(plain), optimizer=rules, kernel=k) for k in ("triton", "auto")]
    optimizers = list(map(sw.get_fused_optimizers, models))
    with mock.patch.object(TritonKernel, "sum_held", side_effect=AssertionError("not fused")):
        for step in range(3):
            lengths = torch.randint(3, (len(names) * 3,))
            batch = sw.JaggedBatch(names, torch.randint(6, (int(lengths.sum()),)), lengths)
            outputs = [model(batch) for model in models]
            if step == 0:
                torch.testing.assert_close(outputs[0], outputs[1], atol=1e-6, rtol=0)
            gradient = torch.randn_like(outputs[0])
            for output, optimizer in zip(outputs, optimizers, strict=True):
                output.backward(gradient)
                optimizer.step()
                optimizer.zero_grad()
    reference.assert_same_state(*map(exact_state, models, optimizers))


def train_one_bag(dim, ids, offsets, rule, passes=1):
    """One step with per-sample weights. Values are eighths, so sums are exact in any order."""
    torch.manual_seed(0)
    plain = nn.EmbeddingBag.from_pretrained(torch.randint(-8, 9, (5, dim)) / 8, False, mode="sum")
    name, settings = RULES[rule]
    model = sw.shard(
        copy.deepcopy(plain), optimizer=sw.TableOptimizer(name, **settings), kernel="triton"
    )
    weights = torch.randint(-8, 9, ids.shape) / 8
    gradient = torch.randint(-8, 9, (len(offsets), dim)) / 8
    outputs = []
    for module, optimizer in (
        (model, sw.get_fused_optimizers(model)),
        (plain, reference.table_optimizer([plain.weight], name, settings)),
    ):
        for _ in range(passes):
            outputs.append(module(ids, offsets, weights))
            outputs[-1].backward(gradient)
        optimizer.step()
    assert torch.equal(outputs[0], outputs[-1])
    reference.assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("passes", [1, 2])
def test_a_width_of_1280_with_weights_and_an_empty_bag(passes):
    train_one_bag(
        1280, torch.tensor([4, 0, 4, 2, 1, 4]), torch.tensor([0, 5, 5]), "rowwise", passes
    )


def test_a_hot_row_is_summed_in_pieces_of_both_sizes():
    """Its run starts at term 990: 2 alone, a small piece, a large one, a small one, and 3 alone."""
    ids = torch.tensor([0] * 990 + [3] * (2 + 32 + 1024 + 32 + 3) + [4] * 5)
    train_one_bag(4, ids[torch.randperm(len(ids))], torch.arange(0, len(ids), 4), "sgd")


def test_weights_of_ids_get_their_gradient():
    plain = nn.EmbeddingBag(5, 6, mode="sum")
    model = sw.shard(
        copy.deepcopy(plain), optimizer=sw.TableOptimizer("sgd", lr=1), kernel="triton"
    )
    gradients = []
    for module in (model, plain):
        weights = torch.linspace(-1, 1, 6).view(2, 3).requires_grad_()
        module(torch.tensor([[1, 1, 4], [0, 4, 2]]), None, weights).sin().sum().backward()
        gradients.append(weights.grad)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_a_gradient_of_zeros_that_has_no_memory():
    """The backward of `sgn` gives one."""
    rule = sw.TableOptimizer("sgd", lr=1)
    model = sw.shard(nn.EmbeddingBag(5, 6, mode="sum"), optimizer=rule, kernel="triton")
    before = sw.full_state_dict(model)
    weights = torch.ones(1, 2, requires_grad=True)
    model(torch.tensor([[1, 4]]), None, weights).sgn().sum().backward()
    sw.get_fused_optimizers(model).step()
    assert not weights.grad.any()
    reference.assert_same_state(sw.full_state_dict(model), before, atol=0)


def tiles_that_step_the_copies(rank, size):
    """Each rank has a table of its own, of another width, whose gradient is in a dense buffer."""
    dims = {"odd": 7, "wide": 64, "copied": 8}
    bags = sw.EmbeddingBagCollection([sw.TableConfig(name, 3, dim) for name, dim in dims.items()])
    owners = {"odd": [0], "wide": [1], "copied": [0, 1]}
    plans = [
        TablePlan(
            name,
            3,
            dim,
            "replicated" if name == "copied" else "table_wise",
            tuple(ShardPlan(owner, (0, 3), (0, dim)) for owner in owners[name]),
        )
        for name, dim in dims.items()
    ]
    rule = sw.TableOptimizer("rowwise_adagrad", lr=1)
    sw.shard(bags, optimizer=rule, plan=sw.Plan(size, tuple(plans)), kernel="triton")
    for _ in range(2):
        bags(sw.JaggedBatch(list(dims), torch.arange(3), torch.ones(3).long())).sum().backward()
        sw.clip_grad_norm_(bags, 0.1)
    with mock.patch.object(GridExecutor, "__call__") as launch:
        sw.get_fused_optimizers(bags).step()
    updates = [call.kwargs for call in launch.call_args_list if "MOVES_STATE" in call.kwargs]
    return {(each["COLUMNS"], each["VECTOR"]) for each in updates}


def test_copies_of_a_table_sum_their_rows_in_the_same_order(pool):
    """On a GPU that order follows from the tile. The interpreter has one order for all tiles."""
    first, second = pool.run(2, tiles_that_step_the_copies)
    assert first & second


@pytest.mark.parametrize(
    ("dtype", "interpret", "message"),
    [(torch.float64, "1", "fp32 and bf16"), (torch.float32, "0", "TRITON_INTERPRET=1")],
)
def test_what_triton_cannot_serve_is_refused(dtype, interpret, message, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.shard(
            nn.Embedding(3, 2, dtype=dtype),
            optimizer=sw.TableOptimizer("sgd", lr=1),
            kernel="triton",
        )


def uses_triton(rank, size, width):
    """Rank 0 alone has a shard of the second table."""
    bags = sw.EmbeddingBagCollection(
        [sw.TableConfig("copied", 2, 4), sw.TableConfig("t", 2, width)]
    )
    rule = sw.TableOptimizer("sgd", lr=1)
    constraints = {"copied": {"sharding": ["replicated"]}, "t": {"ranks": [0]}}
    plan = sw.plan(bags, optimizer=rule, world_size=size, constraints=constraints)
    sw.shard(bags, optimizer=rule, plan=plan, kernel="triton")
    return isinstance(bags._lookup._lookup._kernel, TritonKernel)


@pytest.mark.parametrize(("width", "expected"), [(8192, True), (8193, False)])
def test_all_copies_of_a_table_take_the_same_kernel(pool, width, expected):
    assert pool.run(2, uses_triton, width) == [expected] * 2
