"""Built-in models and users' own: against plain PyTorch, and in the dry run."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import shardwright as sw
from shardwright.conf.compose import load_config
from shardwright.conf.model_schema import model_target
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.build import build_trainer
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.data.click.rows import IdFeature, Label
from shardwright.trainer.data.sampler import Sampler
from shardwright.trainer.models.cross import CrossInteraction
from shardwright.trainer.runtime.dense_sync import DenseGradSync
from shardwright.trainer.tasks.click.building import build_model
from shardwright.trainer.tasks.click.calling import as_outputs
from shardwright.trainer.tasks.click.spec import stated_sizes
from shardwright.trainer.tasks.click.traced_sizes import trace_sizes
from tests.support.marks import slow
from tests.support.reference import RowwiseAdagrad, assert_same_state
from tests.trainer.training import CPU, own, with_backend

# 152 training rows: the fourth batch has two, so that a rank of three gets none.
DATA = ["data.rows=190", "data.eval_fraction=0.2", "data.table_rows=[300,40,3]"]
DATA += ["data.ids_per_sample=[1,4,1]", "train.batch_size=50", "train.max_steps=5"]
DATA += ["optim.dense.eps=1e-3", "optim.tables.eps=1e-3"]
BUILT_IN = ["dlrm", "dcnv2", "deepfm", "shared_bottom", "mmoe"]
EXTRAS = ["model.dim=6", "+model.dims.cat_1=10", "model.linear=true"]


def train(rank, size, overrides):
    """The weights before and after five steps."""
    trainer, _ = build_trainer(load_config(overrides), Communicator(CPU))
    first = {key: value.clone() for key, value in sw.full_state_dict(trainer.model).items()}
    for step in range(1, 6):
        trainer.step(step)
    return first, sw.full_state_dict(trainer.model)


def train_plainly(overrides, first):
    config = load_config(overrides)
    data = load_task_spec(config).data
    features = sw.ModelFeatures.of(data.shape)
    model = build_model(model_target(config.model), features, None, use_extension=False)
    model.load_state_dict(first)
    kinds = torch.nn.Embedding | torch.nn.EmbeddingBag
    tables = [module.weight for module in model.modules() if isinstance(module, kinds)]
    dense = [p for p in model.parameters() if not any(p is table for table in tables)]
    optimizers = [
        torch.optim.Adam(dense, lr=config.optim.dense.lr, eps=1e-3),
        RowwiseAdagrad(tables, lr=config.optim.tables.lr, eps=1e-3),
    ]
    names = [feature.name for feature in features.ids]
    order = Sampler(152, 50, config.seed, shuffle=True)
    for step in range(5):
        rows = data.take(order.batch(step)[1])
        ids = sw.JaggedBatch(names, torch.tensor(rows.ids), torch.tensor(rows.lengths).flatten())
        answer = model(sw.ModelBatch(torch.tensor(rows.numeric), ids))
        logits = answer["label"] if isinstance(answer, dict) else answer.flatten()
        model.zero_grad()
        F.binary_cross_entropy_with_logits(logits, torch.tensor(rows.labels[:, 0])).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "model",
    [
        *([f"model={name}", *EXTRAS] for name in BUILT_IN),
        slow(["model=mmoe", *EXTRAS, "train.fsdp=true"]),
        [own("Mixed"), "planner.sharding=row_wise"],
        slow([own("Mixed"), "train.fsdp=true"]),
        [own("OnTorchRec")],
        slow([own("OnSequences")]),
    ],
    ids=lambda model: f"{model[0]} {model[-1]}",
)
def test_equals_its_unsharded_self(pool, model):
    first, last = pool.run(3, train, [*DATA, *model])[0]
    assert_same_state(last, train_plainly([*DATA, *model], first))
    assert all(not torch.equal(first[key], last[key]) for key in first)


@pytest.mark.slow
def test_an_own_model_compiles():
    overrides = [*DATA, own("Mixed"), "train.compile=true"]
    counter = CompileCounterWithBackend("aot_eager")
    with with_backend(counter):
        first, last = train(0, 1, overrides)
    assert_same_state(last, train_plainly(overrides, first))
    assert any("layer_norm" in graph.code for graph in counter.graphs)


def test_a_constructor_gives_plain_tables_their_first_values_at_any_size(pool):
    overrides = [*DATA, own("Mixed"), "planner.sharding=row_wise"]
    first, _ = pool.run(3, train, overrides)[0]
    assert_same_state(first, train(0, 1, overrides)[0], atol=0)
    assert first["user.weight"].std() == pytest.approx(0.05, rel=0.1)
    assert (first["tags.weight"] == 0.25).all()


def test_tied_assigned_and_frozen_tables(pool):
    overrides = [*DATA, own("Tied"), "planner.sharding=row_wise"]
    user, frozen = load_task_spec(load_config(overrides)).tables
    assert (user.projected, frozen.projected, frozen.update) == (1, 0, None)
    first, last = pool.run(3, train, overrides)[0]
    assert torch.equal(first["user.weight"].flatten(), torch.linspace(-1, 1, 1200))
    assert_same_state(last, train_plainly(overrides, first))


def test_an_own_model_takes_bf16_and_an_optimizer_for_each_table():
    overrides = [*DATA, own("Mixed"), "+optim.per_table.user={name:sgd,lr:0}"]
    narrow = [f"train.{kind}precision=bf16" for kind in ("", "dense_", "table_")]
    first, last = train(0, 1, [*overrides, *narrow])
    _, exact = train(0, 1, overrides)
    assert last["user.weight"].dtype == last["heads"].dtype == torch.bfloat16
    assert torch.equal(first["user.weight"], last["user.weight"])
    assert not torch.equal(first["heads"], last["heads"])
    torch.testing.assert_close(last["heads"].float(), exact["heads"], atol=0.01, rtol=0)


FEATURES = sw.ModelFeatures(
    ids=(IdFeature("a", 9, 1), IdFeature("b", 9, 1, table="a"), IdFeature("c", 5, 2)),
    numeric=2,
    labels=(Label("click", "binary", 0.2), Label("price", "number", 30, 5)),
)


@pytest.mark.parametrize("name", BUILT_IN)
def test_one_output_a_label_from_its_mean_and_the_stated_parameters(name):
    target = model_target(load_config([f"model={name}", "+model.dims.a=3", *EXTRAS[::2]]).model)
    torch.manual_seed(0)
    model = build_model(target, FEATURES, None, use_extension=False)
    ids = sw.JaggedBatch(list("abc"), torch.arange(3), torch.ones(3, dtype=torch.int64))
    (outputs,) = model(sw.ModelBatch(torch.zeros(1, 2), ids)).tolist()
    assert outputs == pytest.approx([np.log(0.2 / 0.8), 0], abs=0.3)
    sizes = stated_sizes(target, FEATURES)
    assert sizes.tables == model.embeddings.configs
    assert [table.dim for table in sizes.tables] == [3, 6, 2, 2]
    dense = sum(p.numel() for key, p in model.named_parameters() if "embeddings" not in key)
    assert sizes.parameters == dense


def test_the_linear_term_adds_a_weight_for_each_id_and_number():
    target = model_target(load_config(["model.linear=true"]).model)
    model = build_model(target, FEATURES, None, use_extension=False)
    weights = torch.tensor([1, 1, 0.5, 2])
    ids = sw.JaggedBatch(list("abc"), torch.tensor([7, 7, 1, 4]), torch.tensor([1, 1, 2]), weights)
    batch = sw.ModelBatch(torch.tensor([[3.0, -1]]), ids)
    with torch.no_grad():
        before = model(batch)
        model.embeddings.bag("a_linear").weight[7] = torch.tensor([1.0, 0])
        model.embeddings.bag("c_linear").weight[:, 1] = torch.arange(5)
        model.numeric_weights[0] = torch.tensor([10, 1])
        assert (model(batch) - before)[0].tolist() == pytest.approx([2 + 29, 0.5 + 8])


@pytest.mark.parametrize("extras", [[], ["+model.dims.cat_1=80", "model.linear=true"]])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_trace_finds_the_stated_sizes(name, extras):
    config = load_config([f"model={name}", "model.dim=32", "data.rows=200", *extras])
    spec = load_task_spec(config)
    traced = trace_sizes(spec.model, spec.data, "fp32", lambda features: spec.tables[0].skew)
    shapes = [[(t.name, t.rows, t.dim, t.pooling) for t in each.tables] for each in (traced, spec)]
    assert shapes[0] == shapes[1]
    assert traced.dense.parameters == spec.dense.parameters
    assert Counter(traced.dense.blocks) == Counter(spec.dense.blocks)
    assert Counter(traced.dense.root) == Counter(spec.dense.root)
    assert traced.dense.flops == pytest.approx(spec.dense.flops, rel=0.1)
    assert traced.dense.live_bytes == pytest.approx(spec.dense.live_bytes, rel=0.15)


def test_a_trace_allocates_no_table():
    rows = 10**11
    spec = load_task_spec(load_config([*DATA, own("Mixed"), f"data.table_rows=[{rows},40,3]"]))
    tables = {table.name: (table.rows, table.pooling, table.pooled) for table in spec.tables}
    assert tables["user"] == (rows, 1, False) and tables["tags"] == (40, 4, True)


def build_and_fail(rank, size, overrides):
    with pytest.raises(sw.ShardwrightError) as caught:
        train(rank, size, overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model._target_=Ranker"], "a module and a class"),
        (["model._target_=no_pkg.deep.Ranker"], "there is no module 'no_pkg.deep'"),
        ([own("Mixd")], "has no class 'Mixd'. Did you mean 'Mixed'?"),
        (["model._target_=builtins.str"], "must be a torch.nn.Module"),
        ([own("Mixed"), "+model.hiden=3"], "model.hiden is no key of"),
        ([own("Wide")], "add +model.width="),
        ([own("Faulty"), "+model.fault=constructor"], "KeyError: 'no such layer' (at /"),
        ([own("Faulty"), "+model.fault=forward"], "rankers.py, line"),
        ([own("Faulty"), "+model.fault=shape"], "it returned float32 of shape [2, 61]"),
        ([own("Faulty"), "+model.fault=idle"], "do not depend on spare.weight, spare.bias"),
        ([own("Mixed"), "runtime=torchrec"], "only built-in ones"),
        (["task._target_=tests.support.rankers.Mixed"], "a subclass of shardwright.CustomTask"),
        (["task._target_=tests.support.rankers.Summed"], "each row and label, [50, 1], not []"),
        (["task._target_=tests.support.rankers.Uncertain"], "save: log_variances, layer.weight. "),
        (["+task.gamma=2"], "task.gamma applies only with task._target_="),
        (["+model.dims.cat_9=4"], "model.dims: 'cat_9' is no table"),
    ],
)
def test_a_mistake_gets_one_clear_error(overrides, message):
    assert message in build_and_fail(0, 1, [*DATA, *overrides])


def fail_on_one_rank(rank, size):
    config = load_config([*DATA, own("Faulty"), "+model.fault=rank"])
    spec = load_task_spec(load_config([*DATA, own("Faulty"), "+model.fault=none"]))
    spec.model.keys["fault"] = "rank"
    with pytest.raises(sw.ShardwrightError, match="no such layer"):
        build_trainer(config, Communicator(CPU), spec)


def test_a_constructor_that_fails_on_one_rank_stops_all(pool):
    pool.run(3, fail_on_one_rank)


def leave_a_parameter_unused(rank, size):
    model = torch.nn.Linear(1, 1)
    sync = DenseGradSync(model, list(model.parameters()), Communicator(CPU))
    model.weight.sum().backward()
    with pytest.raises(sw.ShardwrightError, match=f"a step on rank {rank} did not use bias,"):
        sync.finish()


def test_a_parameter_that_a_step_leaves_unused_is_named(pool):
    pool.run(2, leave_a_parameter_unused)


def test_a_model_that_fails_on_an_empty_batch_is_warned_of(capsys):
    load_task_spec(load_config([*DATA, own("Faulty"), "+model.fault=view"]))
    warnings = capsys.readouterr().err
    assert "fails on a batch of 0 samples" in warnings and "sigmoid" not in warnings


def test_a_model_that_returns_probabilities_is_warned_of(capsys):
    load_task_spec(load_config([*DATA, own("Faulty"), "+model.fault=sigmoid"]))
    assert "ends in a sigmoid" in capsys.readouterr().err


def test_a_history_is_padded_or_cut():
    ids = sw.JaggedBatch(["a"], torch.tensor([4, 5, 6, 7]), torch.tensor([3, 0, 1]))
    assert ids.to_padded_dense(2, -1).tolist() == [[4, 5], [-1, -1], [7, -1]]
    no_ids = sw.JaggedBatch(["a"], torch.tensor([]).long(), torch.tensor([0]))
    assert no_ids.to_padded_dense(2).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    "answer", [torch.zeros(3), torch.zeros(3, 2).long(), {"click": torch.zeros(3)}, None]
)
def test_outputs_that_are_not_one_a_label_are_refused(answer):
    with pytest.raises(sw.ShardwrightError, match="one output a label"):
        as_outputs(answer, FEATURES.labels, 3)


def test_outputs_by_name_are_put_in_the_labels_order():
    answer = {"price": torch.ones(3, 1), "click": torch.zeros(3).bfloat16()}
    assert as_outputs(answer, FEATURES.labels, 3).tolist() == [[0, 1]] * 3


@pytest.mark.parametrize("chosen", [[], ["model=dcnv2"], ["+experiment=bench_kaggle"]])
def test_an_own_class_gets_the_keys_that_the_user_sets_and_no_others(chosen):
    config = load_config([*chosen, "model._target_=a.B", "+model.dim=16", "model.hidden=[2]"])
    assert vars(model_target(config.model)) == {"path": "a.B", "keys": {"dim": 16, "hidden": [2]}}


def test_the_cross_network_is_torchrecs():
    from torchrec.modules.crossnet import LowRankCrossNet  # workers import this file too

    ours, theirs = CrossInteraction(12, 3, 4), LowRankCrossNet(12, 3, 4)
    for layer, (down, up) in enumerate(zip(ours.down, ours.up, strict=True)):
        down.weight, up.weight = theirs.V_kernels[layer], theirs.W_kernels[layer]
        up.bias = theirs.bias[layer]
        torch.nn.init.normal_(up.bias)
    values = torch.randn(5, 12)
    torch.testing.assert_close(ours(values[:, :4], values[:, 4:]), theirs(values))
