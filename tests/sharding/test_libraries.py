"""What we rely on in PyTorch's private APIs and in FBGEMM's raw ops."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.sharding import torch_private
from tests.support import pool as workers


def test_wrapper_tensors_have_a_shape_and_see_ops():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "function"

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7)

    huge = torch_private.wrapper_tensor(Wrapper, (2**40, 8), torch.float32, torch.device("cpu"))
    assert huge.sum() == "function"
    with torch_private.plain_torch_functions():
        assert huge.shape == (2**40, 8) and huge.sum() == 7


def hidden_from_ddp(rank, size):
    model = torch.nn.Linear(1, 1)
    for parameter in model.parameters():
        parameter.data.fill_(rank)
    torch_private.hide_from_ddp(model, ["bias"])
    DistributedDataParallel(model)
    return (
        model.weight.item(),
        model.bias.item(),
        torch_private.collective_timeout(dist.group.WORLD, torch.device("cpu")),
    )


def test_ddp_ignore_list_and_group_timeout(pool):
    assert pool.run(2, hidden_from_ddp)[1] == (0, 1, workers.TIMEOUT)


def test_the_wrapper_of_compile_is_known():
    module = torch.nn.Linear(1, 1)
    assert torch_private.is_compiled(torch.compile(module))
    assert not torch_private.is_compiled(module)


def test_multi_tensor_ops():
    values, overflow = [torch.tensor([2.0]), torch.tensor([float("inf")])], torch.zeros(1)
    torch_private.foreach("mul_")(values, 3)
    torch_private.unscale_and_check(values, overflow, torch.tensor([0.5]))
    assert (values[0].item(), overflow.item()) == (3, 1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fast_products_are_reported_for_the_types_that_onednn_accepts(dtype):
    matrix = torch.ones(2, 2, dtype=dtype)
    try:
        torch.nn.functional.linear(matrix.to_mkldnn(), matrix.to_mkldnn())
        accepted = True
    except RuntimeError:
        accepted = False
    assert torch_private.cpu_has_fast_matmul(dtype) == accepted


@pytest.mark.parametrize("fast", ["bf16", "fp16"])
def test_each_narrow_type_is_asked_about_by_its_own_name(fast, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    for name in ("bf16", "fp16"):
        answer = name == fast
        monkeypatch.setattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", lambda a=answer: a)
    assert torch_private.cpu_has_fast_matmul(torch.bfloat16) == (fast == "bf16")
    assert torch_private.cpu_has_fast_matmul(torch.float16) == (fast == "fp16")


def test_torch_function_modes_can_be_turned_off():
    class Intercepting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "intercepted"

    values = torch.ones(2)
    with Intercepting():
        with torch_private.no_torch_functions():
            inside = values.tolist()
        outside = values.tolist()
    assert (inside, outside) == ([1, 1], "intercepted")


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_seen_until_removed(register):
    weight = torch.nn.Parameter(torch.ones(2))
    assert not torch_private.has_hooks(weight)
    handle = getattr(weight, register)(lambda tensor: None)
    assert torch_private.has_hooks(weight)
    handle.remove()
    assert not torch_private.has_hooks(weight)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_module_hooks_are_seen_until_removed(kind):
    module = torch.nn.ReLU()
    handle = getattr(module, f"register_{kind}_hook")(print)
    assert torch_private.has_call_hooks(module)
    handle.remove()
    assert not torch_private.has_call_hooks(module)


def test_global_module_hooks_are_seen_until_removed():
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert torch_private.has_global_hooks()
    assert not torch_private.has_global_hooks()


def test_a_backward_pass_has_a_number_and_calls_back_at_its_end():
    events, weight = [], torch.ones(1, requires_grad=True)
    weight.register_post_accumulate_grad_hook(lambda _: events.append("gradient"))

    def in_backward(gradient):
        number = torch_private.backward_pass_id()
        torch_private.after_backward(lambda: events.append(number))

    for _ in range(2):
        loss = 2 * weight
        loss.register_hook(in_backward)
        loss.backward()
    assert events[::2] == ["gradient"] * 2 and len(set(events[1::2])) == 2


def test_a_change_through_a_view_raises_the_version():
    tensor = torch.ones(3)
    before = torch_private.version(tensor)
    tensor[:1].zero_()
    assert torch_private.version(tensor) > before


def test_leaves_of_nested_data():
    assert torch_private.leaves({"a": [1, (2,)], "b": "text"}) == [1, 2, "text"]


def test_other_wrapper_tensors_can_still_be_assigned_to_data():
    with FakeTensorMode():
        target, source = torch.ones(2), torch.ones(3)
    target.data = source
    assert target.shape == (3,)


def test_access_to_a_tensors_memory_can_be_forbidden():
    tensor = torch.ones(3)
    torch_private.forbid_data_access(tensor)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        tensor.data_ptr()


def test_an_optimizer_applied_in_backward_is_seen():
    layer = torch.nn.Linear(1, 1)
    _apply_optimizer_in_backward(torch.optim.SGD, [layer.weight], {"lr": 1})
    assert torch_private.updated_in_backward(layer.weight) and torch_private.has_hooks(layer.weight)
    assert not torch_private.updated_in_backward(layer.bias)


def test_a_backward_pass_knows_which_nodes_it_will_reach():
    wanted, other = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    branches, answers = [wanted * 2, other * 2], []
    loss = sum(branches).sum()
    loss.register_hook(
        lambda grad: answers.extend(torch_private.will_run(b.grad_fn) for b in branches)
    )
    loss.backward(inputs=[wanted])
    assert answers == [True, False]


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_one_fbgemm_call_serves_all_tables_of_a_width_and_any_width_works(optimizer):
    dims = (1, 3, 10, 1280)
    tables = [sw.TableConfig(f"t{number}", 8, dim) for number, dim in enumerate(3 * dims)]
    model = sw.EmbeddingBagCollection(tables)
    sw.shard(
        model, optimizer=sw.TableOptimizer(optimizer, lr=1), sharding="table_wise", kernel="fbgemm"
    )
    ids = torch.arange(len(tables)) % 8
    batch = sw.JaggedBatch(model.feature_names, ids, torch.ones_like(ids))
    before = model(batch).detach()
    with torch.profiler.profile() as profile:
        model(batch).sum().backward()
        sw.get_fused_optimizers(model).step()
    assert [event.name for event in profile.events() if "fbgemm" in event.name] == [
        *["fbgemm::split_embedding_codegen_forward_cpu"] * len(dims),
        *[f"fbgemm::split_embedding_backward_codegen_{optimizer}_cpu"] * len(dims),
    ]
    torch.testing.assert_close(model(batch), before - 1)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_an_optimizer_is_the_same_without_its_guards(name):
    kind, results = getattr(torch.optim, name), []
    for each in (kind, torch_private.without_compile_guards(kind)):
        weight = torch.nn.Parameter(torch.arange(4.0))
        optimizer = each([weight], lr=0.1, weight_decay=0.1)
        for _ in range(3):
            weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(weight.tolist())
    assert results[0] == results[1] != [0, 1, 2, 3]
