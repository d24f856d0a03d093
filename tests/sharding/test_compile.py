"""torch.compile of sharded models, with aot_eager. tests/full has inductor."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.exc import Unsupported

import shardwright as sw
from shardwright.sharding.eager import runs_eagerly
from tests.support.compiling import (
    OUR_REASON,
    Collection,
    Leaves,
    TorchRecBags,
    TorchRecSequences,
    assert_compiled_once,
    train_compiled,
    train_plainly,
)
from tests.support.marks import slow
from tests.support.reference import assert_same_state
from tests.support.weights import DIM, ROWS, USES, Net, batch_of, sharded

SGD = sw.TableOptimizer("sgd", lr=0.1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    "kind, size, ddp, dynamic",
    [
        (Collection, 2, "inside", None),
        slow(Collection, 3, None, None),
        (TorchRecBags, 3, "outside", None),
        # Where the model itself holds a tensor with a row for each id, torch must be told.
        (Leaves, 2, "outside", True),
        slow(TorchRecSequences, 2, None, True),
    ],
)
def test_gives_the_unsharded_weights_and_compiles_once(pool, kind, size, ddp, dynamic):
    if issubclass(kind, TorchRecBags):
        pytest.importorskip("torchrec")
    for counts in pool.run(size, train_compiled, kind, ddp, "aot_eager", dynamic):
        assert_compiled_once(counts, kind, ddp)


@pytest.mark.slow
def test_by_default_torch_makes_a_size_dynamic_at_its_first_change(pool):
    for counts in pool.run(3, train_compiled, Leaves, "inside"):
        assert counts.our_breaks == Leaves.breaks
        assert counts.frames[1:] == counts.frames[1:2] * 4


@pytest.mark.parametrize("kind", [Leaves, Collection])
def test_a_compiled_step_never_enters_the_code_of_tables(kind):
    model = kind()
    plain = copy.deepcopy(model)
    train_plainly(plain, size=1)
    sw.shard(model, optimizer=SGD)
    tables = sw.get_fused_optimizers(model)
    dense = torch.optim.SGD(sw.dense_parameters(model), lr=0.1)
    clip = sw.clip_grad_norm_

    @torch.compile(backend="eager")
    def step(batch):
        loss = model(*batch)
        if kind is Collection:
            model.bags.prefetch(batch[0])
        loss.backward()
        clip(model, 1e9)
        tables.step()
        tables.zero_grad()

    for number in range(5):
        step(model.batch(number, 0))
        dense.step()
        dense.zero_grad()
    assert_same_state(sw.full_state_dict(model), plain.state_dict())
    files = {Path(code().co_filename) for code in input_codes.seen if code()}
    assert Path(__file__) in files
    assert not [file for file in files if file.is_relative_to(Path(sw.__file__).parent)]


def test_fullgraph_says_why_it_cannot_work():
    leaves, collection = Leaves(), Collection()
    sw.shard(torch.nn.ModuleList([leaves, collection]), optimizer=SGD)
    ids, numeric = Collection.batch(0, 0)
    calls = [
        lambda: leaves.words(ids.values()),
        lambda: leaves.tags(ids.values().view(1, -1)),
        lambda: F.linear(numeric, leaves.words.weight),
        lambda: collection(ids, numeric),
    ]
    for call in calls:
        with pytest.raises(Unsupported, match=f"{OUR_REASON}.*without fullgraph=True"):
            torch.compile(call, backend="eager", fullgraph=True)()


@pytest.mark.parametrize(
    "name", ["products", "gram", "cosines", slow("einsum"), slow("positions"), "flat"]
)
def test_ops_on_a_weight_give_the_eager_values_and_gradient(name):
    results = []
    for model in (Net(USES[name]), sharded(Net(USES[name]), "grid", 1)):
        forward = torch.compile(model, backend="aot_eager") if results else model
        loss, used = forward(*batch_of(0))
        loss.backward()
        results.append((used, torch.zeros(ROWS, DIM) + model.w.grad))
    torch.testing.assert_close(*results)


def scores_of(hidden, weight):
    return hidden @ weight.T


@pytest.mark.parametrize(
    ("score", "resumes"),
    [
        (lambda h, w: (h.sin() @ w.T).cos(), False),
        (lambda h, w: torch.matmul(h.sin(), w.t()).cos(), True),
        (lambda h, w: torch.matmul(h.sin(), w.T).cos(), False),
        (lambda h, w: scores_of(h.sin(), w).cos(), True),
    ],
)
def test_torch_compiles_again_after_a_call_but_not_after_an_operator(score, resumes):
    ops = []

    def backend(graph, inputs):
        ops.extend(node.target for node in graph.graph.nodes)
        return graph

    hidden, _ = batch_of(0)
    scores = torch.compile(score, backend=backend)(hidden, sharded(Net(), "grid", 1).w)
    torch.testing.assert_close(scores, score(hidden, Net().w))
    assert ("cos" in ops) == resumes


def test_bad_ids_raise_the_eager_error():
    model = Leaves()
    sw.shard(model, optimizer=SGD)
    words, tags, offsets = Leaves.batch(0, 0)
    with pytest.raises(sw.ShardwrightError, match="words"):
        torch.compile(model, backend="eager")(words + 100, tags, offsets)


def test_the_mark_covers_callees_but_no_other_user_of_a_decorator():
    def is_compiled(values):
        return values + torch.compiler.is_compiling()

    marked = runs_eagerly(torch.no_grad()(lambda values: is_compiled(values)))
    unmarked = torch.no_grad()(lambda values: is_compiled(values))
    both = torch.compile(lambda zero: (marked(zero), unmarked(zero)), backend="eager")
    assert both(torch.zeros(())) == (0, 1)
