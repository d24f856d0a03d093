"""What cannot be sharded faithfully is refused by name, and so is input that C would trust."""

import copy
import pkgutil

import pytest
import torch
import torchrec
from torch import nn
from torch.ao.nn import quantized
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.tensor_pool import TensorPool

import shardwright as sw
from shardwright.sharding.integrations.unsupported import REASONS
from tests.support.reference import assert_same_state

SGD = sw.TableOptimizer("sgd", lr=0.5)
CPU = torch.device("cpu")
LARGEST = 2**63 - 1


def configs():
    return [torchrec.EmbeddingBagConfig(16, 4, "t", feature_names=["f"])]


def keyed(ids=(3, 1, 3), **options):
    return torchrec.KeyedJaggedTensor(
        ["f"], torch.tensor(ids), lengths=torch.tensor([2, 1]), **options
    )


def key_to_row(tables):
    policy = mc_modules.LFU_EvictionPolicy()
    index = mc_modules.MCHManagedCollisionModule(16, CPU, policy, eviction_interval=1)
    return mc_modules.ManagedCollisionCollection({"t": index}, tables)


def managed_collision():
    torch.manual_seed(0)
    tables = configs()
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(tables), key_to_row(tables)
    )


def quantised_collection():
    bags = torchrec.EmbeddingBagCollection(configs())
    observer = torch.ao.quantization.PlaceholderObserver
    bags.qconfig = torch.ao.quantization.QConfig(
        activation=observer.with_args(dtype=torch.float),
        weight=observer.with_args(dtype=torch.qint8),
    )
    return torchrec.quant.EmbeddingBagCollection.from_float(bags)


NEED_ONE_RANK = {
    "ManagedCollisionEmbeddingBagCollection assigns rows.*DynamicTableConfig": managed_collision,
    "MCHManagedCollisionModule assigns rows": lambda: key_to_row(configs()),
    "FusedEmbeddingBagCollection updates": lambda: FusedEmbeddingBagCollection(
        configs(), torch.optim.SGD, {"lr": 0.1}, device=CPU
    ),
    "TensorPool stores": lambda: TensorPool(4, 4, torch.float32),
    "EmbeddingBag holds quantised": lambda: quantized.EmbeddingBag(4, 4),
    "EmbeddingBagCollection holds quantised": quantised_collection,
}


def refused_on_all_ranks(rank, size):
    for message, build in NEED_ONE_RANK.items():
        model = nn.ModuleDict({"fine": nn.Embedding(3, 2), "odd": build()})
        with pytest.raises(sw.ShardwrightError, match=f"'odd.*' over 2 ranks: {message}"):
            sw.shard(model, optimizer=SGD)
        assert type(model["fine"]) is nn.Embedding


def test_modules_whose_ranks_would_drift_apart_are_refused(pool):
    pool.run(2, refused_on_all_ranks)
    with pytest.raises(sw.ShardwrightError, match="over 8 ranks: ManagedCollision"):
        sw.plan(managed_collision(), optimizer=SGD, world_size=8)


@pytest.mark.parametrize("name", REASONS)
def test_each_refused_class_exists_under_that_name(name):
    kind = pkgutil.resolve_name(name)
    assert issubclass(kind, nn.Module) and f"{kind.__module__}.{kind.__qualname__}" == name


def assert_trains_alike(plain, call):
    model = sw.shard(copy.deepcopy(plain), optimizer=SGD, sharding="row_wise")
    dense = torch.optim.SGD([{"params": list(sw.dense_parameters(model))}], lr=0.5)
    ours = sw.CombinedOptimizer([sw.get_fused_optimizers(model), dense])
    for module, optimizer in ((model, ours), (plain, torch.optim.SGD(plain.parameters(), lr=0.5))):
        for _ in range(3):
            call(module).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(sw.full_state_dict(model), plain.state_dict())


def test_one_rank_trains_a_managed_collision_collection_as_torchrec_does():
    assert_trains_alike(managed_collision(), lambda m: m(keyed([10**9, 7, 10**12]))[0].values())


def wrappers_train_alike(rank, size):
    torch.manual_seed(0)
    weighted = torchrec.EmbeddingBagCollection(configs(), is_weighted=True)
    positions = PositionWeightedModuleCollection({"f": 2})
    for plain in (
        FeatureProcessedEmbeddingBagCollection(weighted, positions),
        EmbeddingTower(torchrec.EmbeddingBagCollection(configs()), nn.Identity()),
    ):
        assert_trains_alike(plain, lambda module: module(keyed()).values())


def test_torchrecs_stateless_wrappers_are_sharded(pool):
    pool.run(2, wrappers_train_alike)


def collection_with(change):
    bags = torchrec.EmbeddingBagCollection(configs())
    change(bags.embedding_bags)
    return bags


class WithOwnInit(nn.Embedding):
    def init_weights(self, std=0.1):
        nn.init.normal_(self.weight, std=std)


class Packed(torch.Tensor):
    """Stands for the weights of FSDP2 and torchao."""


def with_weight(weight):
    table = nn.Embedding(3, 2)
    table.weight = nn.Parameter(weight)
    return table


def tied_by_memory(view):
    pair = nn.ModuleList([nn.Embedding(3, 2), nn.Linear(2, 3)])
    pair[1].weight = nn.Parameter(view(pair[0].weight))
    return pair


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Embedding.from_pretrained(torch.tensor([[2**40 + 1]])), "not torch.int64"),
        (lambda: nn.Embedding(3, 2, dtype=torch.complex64), "not torch.complex64"),
        (lambda: with_weight(torch.eye(3).to_sparse()), "dense matrix"),
        (lambda: with_weight(torch.ones(3, 2).as_subclass(Packed)), "is a Packed"),
        (lambda: WithOwnInit(3, 2), "WithOwnInit defines 'init_weights'"),
        (lambda: collection_with(lambda bags: bags["t"].register_forward_hook(print)), "a hook"),
        (lambda: collection_with(lambda bags: setattr(bags["t"], "padding_idx", 0)), "padding_idx"),
        (lambda: collection_with(lambda bags: bags.update({"t": nn.ReLU()})), "replaced by.*ReLU"),
        (lambda: tied_by_memory(lambda weight: weight), "'odd.0.weight'.* share memory"),
        (lambda: tied_by_memory(lambda weight: weight.t()), "share memory"),
        (lambda: tied_by_memory(lambda weight: weight[1:]), "share memory"),
    ],
)
def test_what_would_change_the_result_is_refused(build, message):
    with pytest.raises(sw.ShardwrightError, match=f"cannot shard .*{message}"):
        sw.shard(nn.ModuleDict({"odd": build()}), optimizer=SGD)


def test_tables_may_share_memory_that_no_update_crosses():
    vectors = torch.randn(6, 4)
    frozen = [nn.Embedding.from_pretrained(vectors) for _ in range(2)]
    halves = [*vectors.clone().chunk(2), *vectors.clone().chunk(2, dim=1)]
    learning = [nn.Embedding.from_pretrained(half, freeze=False) for half in halves]
    plain = nn.ModuleList(frozen + learning)
    assert_trains_alike(plain, lambda m: torch.cat([table(torch.tensor(1)) for table in m]))


def test_a_deduplicated_batch_is_refused():
    bags = sw.shard(torchrec.EmbeddingBagCollection(configs()), optimizer=SGD)
    with pytest.raises(sw.ShardwrightError, match="inverse_indices"):
        bags(keyed(inverse_indices=(["f"], torch.tensor([[0, 1, 1]]))))


def wrapping_sums(rank, size):
    """Only the last rank's input is bad."""
    bad = rank == size - 1
    bag = sw.shard(nn.EmbeddingBag(20, 16), optimizer=SGD)
    offsets = [0, 2**62, LARGEST, -(2**62), 2] if bad else [0]
    with pytest.raises(sw.ShardwrightError, match="offsets must start at 0, never fall"):
        bag(torch.arange(8), torch.tensor(offsets))
    bags = sw.shard(sw.EmbeddingBagCollection([sw.TableConfig("a", 10, 16)]), optimizer=SGD)
    lengths = [LARGEST, LARGEST, 3] if bad else [1]
    with pytest.raises(sw.ShardwrightError, match="a bag of length"):
        bags(sw.JaggedBatch(["a"], torch.tensor([1]), torch.tensor(lengths)))


@pytest.mark.parametrize("size", [1, 2])
def test_offsets_and_lengths_that_wrap_int64_are_refused(pool, size):
    pool.run(size, wrapping_sums)
