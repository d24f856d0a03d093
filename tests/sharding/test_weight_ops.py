"""A sharded weight gives what the plain one gives, in values, gradients and writes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from shardwright.sharding import torch_private
from tests.support import pretend
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS
from tests.support.weights import DIM, IDS, ROWS, SGD, USES, Net, batch_of, sharded, train_each_use

SOME_USES = list(USES)[::5]
OTHER_USES = [name for name in USES if name not in SOME_USES]
USES_IN_TWO_PARTS = [
    pytest.param(SOME_USES, id="some"),
    pytest.param(OTHER_USES, id="others", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(
    ("size", "kind"), [(1, "grid"), (2, "row_wise"), *(slow(3, kind) for kind in KINDS)]
)
def test_training_matches_plain_pytorch(pool, size, kind):
    pool.run(size, train_each_use, kind, list(USES))


@pytest.mark.parametrize("names", USES_IN_TWO_PARTS)
def test_training_where_a_rank_has_no_shard_and_no_samples(pool, names):
    pool.run(3, train_each_use, "grid", names)


def test_training_on_two_ranks_under_the_other_kinds(pool):
    """To save time, the kinds share the uses out among them."""
    kinds = ["table_wise", "column_wise", "replicated", "grid"]
    for number, kind in enumerate(kinds):
        pool.run(2, train_each_use, kind, list(USES)[number :: len(kinds)])


@pytest.mark.parametrize("names", USES_IN_TWO_PARTS)
def test_a_step_on_a_device_matches_plain_pytorch(device_pool, names):
    """One table is cut by columns, and two by rows."""
    device_pool.run(2, train_each_use, "column_wise", names, pretend.DEVICE, 1)


def under_autocast(rank, size, kind):
    for name in ("products", "without padding", "cosines", "through a layer", "einsum", "norms"):
        results = []
        for model in (Net(), sharded(Net(), kind, size)):
            with torch.autocast("cpu", torch.bfloat16):
                used = USES[name](model, *batch_of(0))
            used.float().mean().backward()
            results.append((used, torch.zeros(ROWS, DIM) + model.w.grad))
        assert results[0][0].dtype == (torch.float32 if name == "norms" else torch.bfloat16)
        torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)  # a few roundings to bf16


@pytest.mark.parametrize("kind", ["row_wise", "grid"])
def test_autocast_gives_pytorchs_dtypes(pool, kind):
    pool.run(2, under_autocast, kind)


def assign(w, index, value):
    w[index] = value


def add_to_rows(w):
    w[IDS[:2]] += 1


WRITES = [
    lambda w, v: w.mul_(2).add_(v, alpha=0.5).clamp_(-1, 1).sub_(torch.arange(DIM) / 8),
    lambda w, v: w.data[0].zero_(),
    lambda w, v: w.data[2:9, 1:].fill_(3),
    lambda w, v: w.T[2].mul_(torch.arange(ROWS)),
    lambda w, v: w[:, 1].copy_(torch.arange(ROWS)),
    lambda w, v: assign(w, -1, w[1] * 2),
    lambda w, v: assign(w, slice(1, 4), v[6:9]),
    lambda w, v: assign(w, IDS[1:], torch.arange(3.0 * DIM).view(3, DIM).to(w.dtype)),
    lambda w, v: assign(w, ([1, -2], slice(2, 6)), 0.25),
    lambda w, v: assign(w, w > 0.5, 0),
    lambda w, v: add_to_rows(w),
    lambda w, v: w.index_add_(0, IDS[1:], torch.ones(3, DIM, dtype=w.dtype), alpha=2).index_fill_(
        0, IDS[:1], 9
    ),
    lambda w, v: w.copy_(v),
    lambda w, v: setattr(w, "data", F.normalize(v.data.float()).to(w.dtype) * 2),
    lambda w, v: torch._foreach_lerp_([w], [v], 0.25),
    lambda w, v: torch._foreach_copy_([w], [torch.ones(ROWS, DIM)]),
    lambda w, v: nn.init.constant_(w[3:], 0.5),
    lambda w, v: nn.init.ones_(w[1]),
    lambda w, v: w.data.renorm_(2, 0, 1),
    lambda w, v: w.view(-1).mul_(torch.arange(ROWS * DIM) / 8).sub_(v.flatten()),
    lambda w, v: w.chunk(3)[1].narrow(1, -2, 2).zero_(),
]


def write_beside_plain(rank, size, kind, dtype):
    plain = Net().to(dtype)
    start = copy.deepcopy(plain.state_dict())
    model = sharded(Net().to(dtype), kind, size)
    for number, write in enumerate(WRITES):
        for each in (plain, model):
            each.load_state_dict(start)
            with torch.no_grad():
                write(each.w, each.others.weight)
        torch.testing.assert_close(model.w.whole(), plain.w, msg=lambda t: f"{number}: {t}")  # noqa: B023
        assert not torch.equal(plain.w, start["items.weight"])


@pytest.mark.parametrize("kind", [*KINDS, "grid"])
def test_writes_match_plain_pytorch(pool, kind):
    pool.run(3, write_beside_plain, kind, torch.bfloat16 if kind == "row_wise" else torch.float32)


def test_data_takes_values_that_have_a_gradient():
    states = []
    for model in (Net(), sharded(Net(), "grid", 1)):
        model.w.data.copy_(nn.Parameter(torch.ones(ROWS, DIM)))
        model.w.data.add_(model.others.weight)[IDS[1:]] = model.mix.weight[:3]
        states.append(sw.full_state_dict(model))
    assert_same_state(*states)


def test_a_result_that_is_detached_in_place_gives_no_gradient():
    model = sharded(Net(), "grid", 1)
    assert not (model.w * 2).detach_().sum().requires_grad


def test_a_write_to_a_bf16_table_keeps_the_lower_halves_of_other_rows_alone():
    model = sharded(Net().bfloat16(), "table_wise", 1)
    optimizer = sw.get_fused_optimizers(model)
    model.w.float().sin().sum().backward()
    optimizer.step()
    lower = optimizer.state[model.w]["lower_half"]
    before = lower.whole()
    model.w.data[4] = 2
    assert before[4].any() and not lower.whole()[4].any()
    assert torch.equal(lower.whole()[5:], before[5:])


INITS = [
    lambda w: nn.init.trunc_normal_(w, std=0.5, a=-0.6, b=0.6),
    lambda w: nn.init.trunc_normal_(w, a=0.5, b=0.6),
    lambda w: nn.init.xavier_uniform_(w[1:]),
    lambda w: nn.init.kaiming_normal_(w.data).clamp_(-0.6, 0.6),
    lambda w: w.data.uniform_(-1, 1).mul_(0.6),
    lambda w: w.copy_(torch.rand_like(w) * torch.randn_like(w).clamp(-0.6, 0.6)),
]


def initialise(rank, size, kind):
    model = sharded(Net(), kind, size)
    torch.manual_seed(rank)
    results = []
    for init in INITS:
        with torch.no_grad():
            init(nn.init.zeros_(model.w))
        results.append(model.w.whole())
    return torch.stack(results)


def test_initial_values_do_not_depend_on_the_plan(pool):
    (alone,) = pool.run(1, initialise, "table_wise")
    assert alone.abs().max() <= (6 / 16) ** 0.5 and alone[1].min() >= 0.5
    assert not alone[2, 0].any() and all(len(values.unique()) > 30 for values in alone)
    for kind in ("column_wise", "replicated", "grid"):
        for values in pool.run(3, initialise, kind):
            torch.testing.assert_close(values, alone, atol=1e-6, rtol=0)


def average_and_copy(rank, size, kind):
    states = []
    for model in (Net(), sharded(Net(), kind, size)):
        target = copy.deepcopy(model).requires_grad_(False)
        averages = [
            AveragedModel(model),
            AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6)),
        ]
        for step in range(3):
            with torch.no_grad():
                model.w.mul_(0.5).add_(step)
            for average in averages:
                average.update_parameters(model)
        for own, source in zip(target.parameters(), model.parameters(), strict=True):
            own.data = 0.9 * own.data + 0.1 * source.data
        copies = nn.ModuleList([model, target, *averages])
        states.append(sw.full_state_dict(copies) | {"rows": target.items(IDS)})
    assert_same_state(*states)


@pytest.mark.parametrize("kind", ["row_wise", "replicated", "grid"])
def test_weight_averaging_and_target_networks(pool, kind):
    pool.run(3, average_and_copy, kind)


def load_under_another_plan(rank, size):
    source, target = sharded(Net(), "row_wise", size), sharded(Net(), "grid", size)
    source.w.data.add_(1)
    source.others.weight.data.mul_(2)
    target.load_state_dict(source.state_dict())
    assert_same_state(sw.full_state_dict(target), sw.full_state_dict(source), atol=0)


def test_a_state_dict_loads_under_another_plan(pool):
    pool.run(3, load_under_another_plan)


def train_a_copy(rank, size):
    tables = [sw.TableConfig("a", 9, 4), sw.TableConfig("b", 5, 4)]
    model = sw.shard(sw.EmbeddingBagCollection(tables), optimizer=SGD, sharding="row_wise")
    before = sw.full_state_dict(model)
    batch = sw.JaggedBatch(["a", "b"], torch.tensor([8, 1, rank]), torch.tensor([2, 1]))
    clone = copy.deepcopy(model)
    for each in (clone, model):
        assert_same_state(sw.full_state_dict(each), before, atol=0)
        each(batch).sum().backward()
        sw.get_fused_optimizers(each).step()
    assert_same_state(sw.full_state_dict(clone), sw.full_state_dict(model), atol=0)
    assert not torch.equal(model.bag("a").weight, before["tables.a.weight"])


def test_a_copy_of_a_collection_trains_by_itself(pool):
    pool.run(2, train_a_copy)


def histogram(tensor):
    """As wandb makes it."""
    flat = tensor.reshape(-1).cpu().detach().type(torch.FloatTensor)
    assert torch.isfinite(flat).all() and not (~torch.isfinite(flat)).all().item()
    return flat.histc(bins=8, min=flat.min().item(), max=flat.max().item())


def read_the_gradient(rank, size, kind):
    seen = []
    for model in (Net(), sharded(Net(), kind, size, sw.TableOptimizer("adam", lr=0.1))):
        model.items(IDS).sin().sum().backward()
        grad = model.w.grad
        seen.append(
            [grad.abs().mean(), grad.norm(dim=1), grad[7] + 0, grad[IDS], grad.count_nonzero()]
        )
        seen[-1] += [histogram(grad), torch.histc(grad, 5), grad.data.norm(2.0), grad.argmax(0)]
        assert not grad.isnan().any() and torch.isfinite(grad).all()
    torch.testing.assert_close(*seen)
    sw.get_fused_optimizers(model).step()
    assert torch.equal(model.w.whole()[1:7], Net().w[1:7])  # the rule is still lazy
    (model.items(IDS[:1]) * (torch.nan if rank else 1)).sum().backward()
    assert model.w.grad.isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("kind", ["row_wise", "replicated", "grid"])
def test_the_gradient_can_be_read(pool, kind):
    pool.run(2, read_the_gradient, kind)


def test_a_gradient_for_the_whole_table_touches_every_row_under_a_lazy_rule():
    rule = sw.TableOptimizer("sgd", lr=0.1, weight_decay=1, lazy=True)
    for use, moved in [(lambda w: w[IDS], 3), (lambda w: w[2:4], ROWS)]:
        model = sharded(Net(), "table_wise", 1, rule)
        use(model.w).sum().backward()
        sw.get_fused_optimizers(model).step()
        assert (model.w.whole() != Net().w).any(1).sum() == moved


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in torch_private.leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.values = max(self.values, tensor.untyped_storage().nbytes() // tensor.itemsize)
        return result


def largest_tensor_of_a_step(rank, size, kind):
    table = sw.shard(nn.Embedding(400, 32, device="meta"), optimizer=SGD, sharding=kind)
    w, h = table.weight, torch.ones(2, 32)
    with LargestTensor() as largest:
        (w.pow(2).sum() + (h @ w[1:].T).sum() + (h @ F.normalize(w).T).sum()).backward()
        (torch.einsum("bd,nd->bn", h, torch.cat([h, w])).sum() + w.view(-1).norm()).backward()
        sw.get_fused_optimizers(table).step()
    return largest.values / w.numel()


@pytest.mark.parametrize("kind", ["row_wise", "column_wise"])
def test_no_rank_allocates_more_than_its_share_of_a_table(pool, kind):
    assert pool.run(4, largest_tensor_of_a_step, kind) == [0.25] * 4


def disagree(rank, size):
    model = sharded(Net(), "row_wise", size)
    for use in [
        lambda: (model.w * torch.full([DIM], rank)).sum(),
        lambda: torch.ones(DIM) @ (model.w + rank).T,
        lambda: model.w[rank:].norm(),
        lambda: torch.cat([torch.full([1, DIM], rank), model.w]).sum(),
        lambda: assign(model.w.data, [rank], 0),
    ]:
        with pytest.raises(sw.ShardwrightError, match="different values to an op on table 'items'"):
            use()
    with pytest.raises(sw.ShardwrightError, match="gathering values of table 'items' on rank 0"):
        model.items(IDS) if rank else model.w.norm()
    with pytest.raises(sw.ShardwrightError, match="id 10 is out of range"):
        model.w[1:][torch.tensor([10 * rank])]


def test_ranks_that_differ_all_raise(pool):
    pool.run(2, disagree)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return 2 * weight.sum()

    @staticmethod
    def backward(ctx, gradient):
        return torch.full((ROWS, DIM), 2.0)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.w.cumsum(0), r"cumsum.*torch\.zeros\(weight\.shape\) \+ weight"),
        (lambda m: torch.cdist(torch.ones(2, DIM), m.w), r"so cdist .*exclude="),
        (lambda m: torch.einsum("nd,md,md->n", m.w, m.w, m.w), "so einsum "),
        (lambda m: m.w.view(-1, 3), "view"),
        (lambda m: m.w.view(-1)[3], "A flattened table takes"),
        (lambda m: m.w.view(-1).softmax(0), "softmax.*A flattened table takes"),
        (lambda m: m.w.view(-1).sum(0), "sum.*A flattened table takes"),
        (lambda m: nn.utils.parameters_to_vector(m.parameters()), "cat.*each tensor by itself"),
        (lambda m: torch.cat([m.w, m.biases.weight]), "cat of .*Check the shapes"),
        (lambda m: m.w.data[None].zero_(), "zero_ on a reshaped row or matrix"),
        (lambda m: m.w.data.unsqueeze(0)[0].zero_(), "zero_ on a reshaped row or matrix"),
        (lambda m: torch.autograd.grad(m.w.sum(), m.w), r"autograd\.grad.*read its \.grad"),
        (lambda m: m.w[1:].register_hook(torch.neg), "a hook on the gradient of a result"),
        (lambda m: F.normalize(m.w).retain_grad(), "retain_grad"),
        (lambda m: nn.Parameter(m.w * 2).sum(), "a gradient for a copy"),
        (lambda m: m.w.data[1:].requires_grad_().sum(), "a gradient for a copy"),
        (lambda m: m.w[::2], r"a slice with a step.*torch\.arange"),
        (lambda m: m.w[IDS, IDS], "single values"),
        (lambda m: m.w.argmax(), "Give it a dim"),
        (lambda m: m.w.mul_(2), r"mul_ while autograd records.*no_grad"),
        (lambda m: torch.zeros_like(m.w).add_(m.w), "add_ while autograd records"),
        (lambda m: m.w.data.add_(torch.ones(2, ROWS, DIM)), "broadcasts"),
        (lambda m: m.w.data[0].view(2, 3)[0].zero_(), "zero_ on a reshaped row"),
        (lambda m: (m.w.sum().backward(), m.w.grad.clamp_(0, 1)), "changing its gradient"),
        (lambda m: Doubled.apply(m.w * 1).backward(), "custom autograd.Function"),
        (lambda m: (Doubled.apply(m.w).backward(), sw.get_fused_optimizers(m).step()), "custom"),
    ],
)
def test_what_cannot_work_names_the_op_the_table_and_a_remedy(misuse, message):
    with pytest.raises(sw.ShardwrightError, match=f"table 'items' .*{message}"):
        misuse(sharded(Net(), "table_wise", 1))


@pytest.mark.parametrize("kind", ["dynamic", "cached"])
def test_a_whole_table_op_is_refused_on_dynamic_and_cached_tables(kind, tmp_path):
    config = sw.DynamicTableConfig if kind == "dynamic" else sw.TableConfig
    bags = sw.EmbeddingBagCollection([config("big", 900, 4)])
    constraints = {"big": {"cache_rows": 200}} if kind == "cached" else {}
    plan = sw.plan(
        bags,
        optimizer=SGD,
        world_size=1,
        batch_size=2,
        disk_per_rank="1GiB",
        constraints=constraints,
    )
    w = sw.shard(bags, optimizer=SGD, plan=plan, disk_dir=tmp_path).bag("big").weight
    for use in (lambda: w.pow(2).sum(), lambda: torch.ones(4) @ w.T, lambda: copy.deepcopy(bags)):
        with pytest.raises(sw.ShardwrightError, match=f"table 'big' .*{kind}"):
            use()
    with pytest.raises(sw.ShardwrightError, match="The op was abs"):
        w.abs()
    if kind == "cached":
        expected = w.whole().mul_(2).index_fill_(0, IDS, 1)
        w.data.mul_(2)[IDS] = 1
        assert torch.equal(w.whole(), expected)
