"""A sharded model is an ordinary module, and its optimizer an ordinary optimizer."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.trainer.runtime.process import peak_rss_bytes
from tests.support.forks import script
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS

SGD = sw.TableOptimizer("sgd", lr=0.1)
ADAGRAD = sw.TableOptimizer("adagrad", lr=0.1, eps=1e-3)
IDS = torch.tensor([[1, 2, 2], [9, 0, 4]])


class Towers(nn.Module):
    """One bag under two names, and another inside a list."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left = self.right = nn.EmbeddingBag(10, 4)
        self.deep = nn.ModuleList([nn.Sequential(nn.EmbeddingBag(10, 4, mode="sum"))])
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.left(ids) * self.right(9 - ids) + self.deep[0](ids)).square().mean()


def names_and_shapes(rank, size, sharding):
    plain, model = Towers(), sw.shard(Towers(), optimizer=ADAGRAD, sharding=sharding)
    for view in (lambda m: m.named_parameters(), lambda m: m.state_dict().items()):
        assert [(k, v.shape) for k, v in view(model)] == [(k, v.shape) for k, v in view(plain)]
    assert model.left is model.right and isinstance(model.left, nn.EmbeddingBag)
    assert list(sw.dense_parameters(model)) == list(model.head.parameters())
    assert model.to("cpu").float() is model
    state = sw.get_fused_optimizers(DistributedDataParallel(model)).state_dict()
    assert list(state["state"]) == ["left.weight", "deep.0.0.weight"]
    assert state["state"]["left.weight"]["sum"].shape == (10, 4)


@pytest.mark.parametrize("sharding", KINDS)
def test_parameters_keep_their_names_and_shapes(pool, sharding):
    pool.run(3, names_and_shapes, sharding)


def scheduled(rank, size, sharding):
    """Every rank has the same batch, so the averaged gradient is that of one batch."""
    plain, model = Towers(), sw.shard(Towers(), optimizer=ADAGRAD, sharding=sharding)
    dense = torch.optim.Adagrad(sw.dense_parameters(model), lr=0.1, eps=1e-3)
    ours = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    theirs = torch.optim.Adagrad(plain.parameters(), lr=0.1, eps=1e-3)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda step: step / 4) for o in (ours, theirs)
    ]
    for step in range(5):
        before = sw.full_state_dict(model)
        model(IDS).backward()
        plain(IDS).backward()
        assert_same_state(sw.full_state_dict(model), before, atol=0)
        for each in (ours, theirs, *schedules):
            each.step()
        if step != 1:  # without it, gradients add up
            model.zero_grad(set_to_none=step != 2)
            plain.zero_grad(set_to_none=step != 2)
        if step == 2:  # stop, and go on with a new model
            saved = copy.deepcopy(
                [model.state_dict(), ours.state_dict(), schedules[0].state_dict()]
            )
            model = sw.shard(Towers(), optimizer=ADAGRAD, sharding=sharding)
            dense = torch.optim.Adagrad(sw.dense_parameters(model), lr=0.1, eps=1e-3)
            ours = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
            schedules[0] = torch.optim.lr_scheduler.LambdaLR(ours, lambda step: step / 4)
            for each, state in zip((model, ours, schedules[0]), saved, strict=True):
                each.load_state_dict(state)
    assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("sharding", KINDS)
def test_weights_move_in_step_alone_and_follow_a_resumed_schedule(pool, sharding):
    pool.run(2, scheduled, sharding)


def test_no_tables_give_an_optimizer_that_still_steps():
    model = sw.shard(nn.Linear(2, 2), optimizer=SGD)
    optimizer = sw.get_fused_optimizers(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.step(lambda: 3.0) == 3.0
    schedule.step()
    optimizer.zero_grad()
    assert optimizer.state_dict()["state"] == {}


def cycle_momentum(model):
    optimizer = sw.get_fused_optimizers(model)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    model(IDS).backward()
    optimizer.step()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(1000, 4), nn.Linear(4, 1000)
        self.bags = nn.EmbeddingBag(1000, 4, mode="sum")
        self.head.weight = self.words.weight
        self.register_buffer("graph", torch.eye(2, device="cpu").to_sparse(), persistent=False)
        self.register_buffer("ones", torch.ones(1, device="cpu").expand(3), persistent=False)

    def reset_parameters(self):
        nn.init.normal_(self.bags.weight, std=0.01)


def partial_backward_passes(rank, size, sharding):
    with torch.device("meta"):
        model = Tied()
    state = sw.full_state_dict(sw.shard(model, optimizer=SGD, sharding=sharding))
    assert [float(state[f"{name}.weight"].std()) for name in ("words", "bags")] == pytest.approx(
        [1, 0.01], rel=0.1
    )
    plain = Tied()
    plain.load_state_dict(state)
    plain.bags.weight.data = torch.ones(1000, 4)
    model.bags.weight.data = torch.ones(1000, 4)
    tables = [plain.words.weight, plain.bags.weight]
    for each, optimizer in (
        (model, sw.get_fused_optimizers(model)),
        (plain, torch.optim.SGD(tables, lr=0.1)),
    ):
        weights, vectors = torch.ones(2, 3, requires_grad=True), each.words(IDS)
        loss = each.head(vectors).square().mean() + each.bags(IDS, None, weights).sum()
        torch.autograd.grad(loss, [vectors, weights], retain_graph=True)  # this must record nothing
        loss.backward(inputs=list(each.parameters()))
        optimizer.step()
    assert_same_state(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("sharding", KINDS)
def test_a_parents_reset_and_partial_backward_passes(pool, sharding):
    pool.run(2, partial_backward_passes, sharding)


def bad_input_on_one_rank(rank, size, sharding):
    model = sw.shard(Towers(), optimizer=SGD, sharding=sharding)
    for bad in (10, -1):
        ids = torch.tensor([[1, bad if rank == 1 else 2]])
        with pytest.raises(sw.ShardwrightError, match=f"id {bad} is out of range for table 'left'"):
            model(ids)
        assert ids[0, 1] == (bad if rank == 1 else 2)
    with pytest.raises(sw.ShardwrightError, match="offsets must"):
        model.left(torch.tensor([1, 2]), torch.tensor([0, 5 if rank == 2 else 1]))
    with pytest.raises(sw.ShardwrightError, match=r"same order.*'deep\.0\.0' on rank 1"):
        (model.deep[0] if rank else model.left)(IDS)
    with pytest.raises(sw.ShardwrightError, match="rank 1, 2 differs"):
        sw.shard(nn.EmbeddingBag(5 + rank, 2), optimizer=SGD)
    torch.testing.assert_close(model(IDS), Towers()(IDS))  # the ranks are still in step


@pytest.mark.parametrize("sharding", KINDS)
def test_bad_input_on_one_rank_is_an_error_on_all(pool, sharding):
    pool.run(3, bad_input_on_one_rank, sharding)


@pytest.mark.parametrize("lengths", [[1, 1, 1], [0, 1, 2]])
def test_each_id_is_checked_against_its_own_table(lengths):
    rows = {"first": 50, "small": 3, "last": 50}
    model = sw.EmbeddingBagCollection([sw.TableConfig(name, n, 2) for name, n in rows.items()])
    sw.shard(model, optimizer=SGD)
    ids, place = torch.full((3,), 49), lengths[0]
    ids[place] = 2
    model(sw.JaggedBatch(list(rows), ids, torch.tensor(lengths)))
    ids[place] = 3
    with pytest.raises(sw.ShardwrightError, match="id 3 is out of range for table 'small'"):
        model(sw.JaggedBatch(list(rows), ids, torch.tensor(lengths)))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.left.weight.cumsum(0), "table 'left' is sharded"),
        (lambda m: m.double(), "before shard"),
        (lambda m: pickle.dumps(m.state_dict()), "full_state_dict"),
        (lambda m: m.left.weight.untyped_storage(), "save_pretrained.*Accelerator"),
        (lambda m: sw.shard(m, optimizer=SGD), "sharded already"),
        (lambda m: (m(IDS).backward(), torch.optim.SGD(m.parameters()).step()), "dense_parameters"),
        (
            lambda m: sw.shard(Towers(), optimizer=SGD, sharding="rowwise"),
            "Did you mean 'row_wise'",
        ),
        (
            lambda m: sw.shard(Towers(), optimizer=SGD, sharding={"lft": "auto"}),
            "Did you mean 'left'",
        ),
        (
            lambda m: sw.shard(Towers(), optimizer={"left": SGD}),
            r"no entry for the tables deep\.0\.0",
        ),
        (
            lambda m: setattr(m.left, "weight", nn.Parameter(torch.ones(10, 4))),
            "cannot be replaced",
        ),
        (lambda m: m.left.weight.register_hook(print), "a hook on its gradient"),
        (lambda m: sw.clip_grad_norm_(m.parameters(), 1), "takes the model"),
        (lambda m: sw.shard(nn.LazyLinear(2), optimizer=SGD), "lazy module"),
        (lambda m: sw.shard(Towers(), optimizer=SGD, plan="plan.json"), "must be a Plan"),
        (cycle_momentum, "cycle_momentum=False"),
        (lambda m: sw.TableOptimizer("sgd", lr=1, eps=1), "no setting 'eps'"),
        (lambda m: sw.TableOptimizer("sgd", lr=-1), "lr must be"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        misuse(sw.shard(Towers(), optimizer=SGD))


def test_no_rank_holds_much_more_than_its_part():
    script(__file__, ranks=4)


if __name__ == "__main__":  # fresh processes, for an honest peak: a 2 GB table on 4 ranks
    torch.distributed.init_process_group("gloo")
    sw.get_fused_optimizers(sw.shard(Towers(), optimizer=SGD))
    before = peak_rss_bytes()
    big = sw.EmbeddingBagCollection([sw.TableConfig("big", 8_000_000, 64)], device="meta")
    sw.shard(big, optimizer=SGD, sharding="row_wise")
    big(
        sw.JaggedBatch(["big"], torch.arange(0, 8_000_000, 1000), torch.tensor([8000]))
    ).sum().backward()
    sw.get_fused_optimizers(big).step()
    assert 512e6 * 0.98 < peak_rss_bytes() - before < 512e6 * 1.08, peak_rss_bytes() - before
    torch.distributed.destroy_process_group()
