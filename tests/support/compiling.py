"""Trains models under torch.compile, beside the unsharded model, and counts what was compiled."""

import copy
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from tests.support.reference import assert_same_state

SAMPLES = 4
ROWS = 31
DIM = 8
OUR_REASON = "a sharded table exchanges messages"


def bags(step, rank, keys):
    """Ids and lengths. Each key has more ids at every step, and another number on each rank."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    lengths = torch.tensor([[9 + 8 * key + step + rank, 0, 2, 1] for key in range(keys)])
    return torch.randint(ROWS, (int(lengths.sum()),), generator=generator), lengths.flatten()


def numbers(step, rank):
    return torch.randn(SAMPLES, DIM, generator=torch.Generator().manual_seed(10 * step + rank))


class Leaves(nn.Module):
    """An Embedding whose output is changed in place, an EmbeddingBag, and a tied output layer."""

    breaks = 3

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.tags = nn.EmbeddingBag(ROWS, DIM)
        self.hidden = nn.Linear(DIM, DIM)

    @staticmethod
    def batch(step, rank):
        ids, lengths = bags(step, rank, keys=1)
        return ids, ids.flip(0), lengths.cumsum(0) - lengths

    def forward(self, words, tags, offsets):
        vectors = self.words(words)
        vectors *= 0.5
        hidden = self.hidden(vectors.mean(0) + self.tags(tags, offsets)).tanh()
        return F.linear(hidden, self.words.weight).logsumexp(1).mean()


class Collection(nn.Module):
    """Our collection, called whole and then by `start` and `wait`."""

    breaks = 3

    def __init__(self):
        super().__init__()
        tables = [sw.TableConfig(name, ROWS, DIM // 2, init_std=0.2) for name in "ab"]
        self.bags = sw.EmbeddingBagCollection(tables)
        self.hidden = nn.Linear(DIM, DIM)

    @staticmethod
    def batch(step, rank):
        return sw.JaggedBatch(["a", "b"], *bags(step, rank, keys=2)), numbers(step, rank)

    def forward(self, ids, numeric):
        whole = self.bags(ids)
        handle = self.bags.start(ids)
        hidden = self.hidden(numeric + whole).tanh()
        return (hidden - handle.wait()).pow(2).mean()


class TorchRecBags(nn.Module):
    breaks = 1

    def __init__(self):
        import torchrec

        super().__init__()
        self.bags = torchrec.EmbeddingBagCollection(self.configs(torchrec.EmbeddingBagConfig))
        self.hidden = nn.Linear(DIM, DIM)

    @staticmethod
    def configs(kind):
        return [kind(ROWS, DIM, name=name, feature_names=[name]) for name in "ab"]

    @staticmethod
    def batch(step, rank):
        import torchrec

        ids, lengths = bags(step, rank, keys=2)
        return torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=lengths), numbers(step, rank)

    def forward(self, ids, numeric):
        pooled = self.bags(ids)
        return (self.hidden(numeric + pooled["a"]) - pooled["b"]).tanh().pow(2).mean()


class TorchRecSequences(TorchRecBags):
    def __init__(self):
        import torchrec

        super().__init__()
        self.bags = torchrec.EmbeddingCollection(self.configs(torchrec.EmbeddingConfig))

    def forward(self, ids, numeric):
        vectors = self.bags(ids)
        hidden = self.hidden(numeric + vectors["a"].values().mean(0))
        return (hidden @ vectors["b"].values().T).tanh().mean()


class Counts(NamedTuple):
    graphs: list[int]  # that the backend has been given, after each step
    frames: list[int]  # that the compiler has looked at, after each step
    our_breaks: int  # in the first step
    other_breaks: int


def train_plainly(model, size):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        for rank in range(size):
            (model(*model.batch(step, rank)) / size).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_compiled(rank, size, kind, ddp, backend="aot_eager", dynamic=None):
    """Five steps, which must give the unsharded weights. `ddp` is "inside", "outside" or None."""
    torch.manual_seed(0)
    model = kind()
    plain = copy.deepcopy(model)
    train_plainly(plain, size)

    sw.shard(model, optimizer=sw.TableOptimizer("sgd", lr=0.1), sharding="row_wise")
    dense = list(sw.dense_parameters(model))
    optimizer = sw.CombinedOptimizer([sw.get_fused_optimizers(model), torch.optim.SGD(dense, 0.1)])
    torch.compiler.reset()
    counters.clear()
    counter = CompileCounterWithBackend(backend)
    wrapped = DistributedDataParallel(model) if ddp == "inside" else model
    wrapped = torch.compile(wrapped, backend=counter, dynamic=dynamic)
    if ddp == "outside":
        wrapped = DistributedDataParallel(wrapped)

    batches = [model.batch(step, rank) for step in range(6)]
    graphs, frames = [], []
    for step in range(5):
        loss = wrapped(*batches[step])
        if kind is Collection:
            model.bags.prefetch(batches[step + 1][0])
        loss.backward()
        if ddp is None:
            for parameter in dense:
                dist.all_reduce(parameter.grad.div_(size))
        optimizer.step()
        optimizer.zero_grad()
        graphs.append(counter.frame_count)
        frames.append(counters["frames"]["total"])
        if step == 0:
            breaks = counters["graph_break"].copy()
    assert_same_state(sw.full_state_dict(wrapped), plain.state_dict(), atol=1e-5)
    ours = sum(count for reason, count in breaks.items() if OUR_REASON in reason)
    return Counts(graphs, frames, ours, breaks.total() - ours)


def assert_compiled_once(counts, kind, ddp):
    assert counts.graphs[0] > 0
    assert counts.graphs == counts.graphs[:1] * 5, counts
    assert counts.our_breaks == kind.breaks, counts
    # DistributedDataParallel's forward has breaks of its own, and takes a new path in step 2.
    frames = counts.frames[1:] if ddp == "inside" else counts.frames
    assert len(set(frames)) == 1, counts
    assert ddp == "inside" or counts.other_breaks == 0, counts
