"""A small model, the ways in which code uses its weights, and their comparison with PyTorch."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.planner.plan import ShardPlan, TablePlan
from tests.support.reference import assert_same_state
from tests.support.scenario import KINDS

ROWS, DIM = 11, 6
SGD = sw.TableOptimizer("sgd", lr=0.1)
IDS = torch.tensor([7, 0, 7, 10])


class Net(nn.Module):
    """`use` is given the module, and one rank's vectors [n, DIM] and ids [n]."""

    def __init__(self, use=None):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.items, self.others = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)
        self.biases = nn.Embedding(ROWS, 1)
        self.mix = nn.Linear(DIM, 4)
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.use = use

    @property
    def w(self):
        return self.items.weight

    def forward(self, vectors, ids):
        """The loss, and what `use` gave."""
        used = self.use(self, vectors, ids)
        spread = torch.linspace(0.5, -1, used.numel()).view(used.shape).to(used.device)
        dense = self.mix(vectors).sum() * self.temperature
        return (used * spread).tanh().sum() / max(1, used.numel()) + dense / 100, used.detach()


def sharded(model, kind, size, optimizer=SGD):
    """`others` lies in another way than `items`. In a grid, the last of three ranks has nothing."""
    if kind != "grid":
        kinds = {"items": kind, "others": KINDS[KINDS.index(kind) - 1], "biases": "row_wise"}
        return sw.shard(model, optimizer=optimizer, sharding=kinds)
    cells = [
        (rows, columns) for rows in [(0, 4), (4, ROWS)] for columns in [(0, 1), (1, 5), (5, 6)]
    ]
    grid = tuple(ShardPlan(i % min(size, 2), *cell) for i, cell in enumerate(cells))
    tables = (
        TablePlan("items", ROWS, DIM, "grid", grid),
        TablePlan("others", ROWS, DIM, "grid", grid),
        TablePlan("biases", ROWS, 1, "table_wise", (ShardPlan(0, (0, ROWS), (0, 1)),)),
    )
    return sw.shard(model, optimizer=optimizer, plan=sw.Plan(size, tables))


def batch_of(rank, step=0):
    """Rank 2 has no samples."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    count = [3, 2, 0, 1][rank]
    vectors = torch.randn(count, DIM, generator=generator)
    return vectors, torch.randint(ROWS, (count,), generator=generator)


def scaled_in_place(m, h, i):
    scaled = m.w * 2
    scaled += m.others.weight
    scaled /= scaled.detach().norm(dim=1, keepdim=True)
    return h @ scaled.T


def into_a_plain_tensor(m, h, i):
    plain = h.new_ones(ROWS, DIM).mul_(m.w)
    plain[0] = m.w[len(h)]
    return plain


def penalty_added_in_place(m, h, i):
    """As DeepCTR-Torch adds up its regularisation."""
    total = h.new_zeros(1)
    for _, parameter in m.named_parameters():
        total += torch.sum(0.002 * torch.abs(parameter))
        total += torch.sum(0.002 * torch.square(parameter))
    return total


USES = {
    "into a plain tensor": into_a_plain_tensor,
    "products": lambda m, h, i: torch.cat(
        [h @ m.w.T, torch.mm(h, m.w.t()), (m.w @ h.T).T, F.linear(h, m.w)]
    ),
    "a batch of products": lambda m, h, i: torch.matmul(h.expand(2, -1, -1), m.w.transpose(0, 1)),
    "with a vector": lambda m, h, i: m.w @ h.sum(0) + h.sum(0) @ m.w.mT,
    "over the rows": lambda m, h, i: (h @ m.w.T).softmax(1) @ m.w,
    "without padding": lambda m, h, i: h[:, 1:] @ m.w[1:, 1:].T,
    "cosines": lambda m, h, i: h @ F.normalize(m.w).T / m.temperature,
    "scaled by a parameter": lambda m, h, i: h @ (m.w / m.temperature.exp()).T,
    "by its own norms": lambda m, h, i: h @ (m.w / m.w.norm(dim=-1, keepdim=True)).T,
    "along columns": lambda m, h, i: h @ (m.w.softmax(0) + F.normalize(m.w, p=1, dim=0)).T,
    "through a layer": lambda m, h, i: m.mix(h) @ F.layer_norm(m.mix(m.w).relu(), [4]).T,
    "two tables": lambda m, h, i: F.linear(h, m.w * m.others.weight - m.biases.weight),
    "a table of biases": lambda m, h, i: (
        F.linear(h, m.w, m.biases.weight.squeeze()) + m.biases.weight.T
    ),
    "in place": scaled_in_place,
    "rows": lambda m, h, i: m.w[i] * m.w[i - ROWS, :] + m.w.index_select(0, i) + m.w[[1]],
    "embedding": lambda m, h, i: F.embedding(torch.stack([i, i * 0]), m.w, padding_idx=0),
    "rows of a result": lambda m, h, i: F.embedding(i, 1 - m.w**2, padding_idx=7) + m.w[1:][i // 2],
    "a mask of rows": lambda m, h, i: m.w[torch.arange(ROWS) % 4 == len(h)],
    "a slice for each rank": lambda m, h, i: h + m.w[: len(h)],
    "one row": lambda m, h, i: h * m.w[len(h)] + m.w[-1, 2] + m.w[:, 0].sum() + m.w[3].unsqueeze(0),
    "centred": lambda m, h, i: h @ (m.w - m.w.mean(0) - m.w[0]).T,
    "gathered": lambda m, h, i: h[:, None, :] * m.w + (i.new_full((ROWS, DIM), len(h)) * m.w),
    "squares": lambda m, h, i: sum(p.pow(2).sum() for p in m.parameters()) / 200,
    "norms": lambda m, h, i: (
        torch.stack(
            [torch.norm(m.w), m.w.norm(1) / 9, torch.linalg.norm(m.w[2:5]), m.w.norm(torch.inf)]
        )
        / 9
    ),
    "statistics": lambda m, h, i: torch.stack(
        [m.w.mean(), m.w.std(), m.w.abs().max(), m.w.var(unbiased=False)]
    ),
    "by axis": lambda m, h, i: (
        m.w.amin(1, True) + m.w.std(0) * m.w.T.logsumexp(1) / 9 + (m.w > 0).sum(0) / 9
    ),
    "gram": lambda m, h, i: (m.w.T @ m.others.weight[:, :4]).square() / 99,
    "two matrices": lambda m, h, i: m.w[:3] @ m.others.weight.T,
    "a penalty added in place": penalty_added_in_place,
    "keywords": lambda m, h, i: (
        torch.pow(input=torch.norm(input=m.w, p=2), exponent=2) / 99
        + torch.matmul(h, other=m.w.permute(1, 0).contiguous())
        + F.linear(input=h, weight=m.w)
    ),
    "einsum": lambda m, h, i: (
        torch.einsum("bld,nd->bln", h[None], m.w)[0]
        + torch.einsum("nd, ...d -> n...", m.w, h).T
        + torch.einsum("bd,dn", [h, m.w.T])
    ),
    "einsum of two tables": lambda m, h, i: (
        torch.einsum("nd,nd->n", m.w, m.others.weight).mean()
        + torch.einsum("na,nb->ba", m.w, m.w) / 9
    ),
    "addmm": lambda m, h, i: torch.addmm(
        m.biases.weight.view(1, -1), h, m.w.t(), beta=2, alpha=0.5
    ),
    "joined by rows": lambda m, h, i: (
        h @ torch.cat([h.new_ones(1, DIM), m.w, m.others.weight[:4], m.mix.weight]).T
    ),
    "joined by columns": lambda m, h, i: torch.cat([m.biases.weight, m.w, m.others.weight], dim=-1)[
        i
    ],
    "joined to a batch": lambda m, h, i: torch.cat([h.new_ones(4, DIM), h, m.w[:2]]),
    "split": lambda m, h, i: h[:, :3] @ m.w.split([4, 7])[1].chunk(2, dim=1)[1].T,
    "new axes": lambda m, h, i: (
        h[:, None] * m.w.unsqueeze(0) + m.w[None, :, :] + m.w[i, None] + m.w.expand(len(h), -1, -1)
    ),
    "positions": lambda m, h, i: (
        h + m.w[None, : len(h)] * m.w[: len(h)].unsqueeze(0).repeat(2, 1, 1)
    ),
    "stacked": lambda m, h, i: torch.stack([m.w, m.others.weight], 1).mean(1)[i],
    "flat": lambda m, h, i: (
        (m.w.view(-1) - m.others.weight.flatten().detach()).norm(3) / 9
        + (m.w.reshape(-1) * torch.arange(ROWS * DIM).to(h)).mean() / 9
        + m.w.view(-1).tanh().view_as(m.w)[i]
    ),
    "bags": lambda m, h, i: F.embedding_bag(torch.stack([i, i // 2], 1), m.w, mode="mean"),
    "distances": lambda m, h, i: (
        F.cosine_similarity(h[:, None], m.w, dim=-1)
        + F.cosine_similarity(m.w, m.others.weight)
        + F.mse_loss(m.w, m.others.weight)
        - F.l1_loss(m.w, m.others.weight, reduction="sum") / 99
    ),
    "extremes": lambda m, h, i: (
        m.w.max(1, keepdim=True).values
        + torch.min(m.w, m.others.weight).min(dim=0)[0]
        + m.w.max(0).indices / 9
        + m.w.renorm(2, 0, 1).argmin(1, True) / 9
        + sum(torch.std_mean(m.w, 0))
    ),
}


@functools.cache
def train_plainly(name, size, steps):
    """What the use gave at each step on each rank, and the last weights."""
    plain = Net(USES[name])
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    values = []
    for step in range(steps):
        losses, used = zip(*(plain(*batch_of(rank, step)) for rank in range(size)), strict=True)
        values.append(used)
        (sum(losses) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not torch.equal(plain.w, Net().w)
    return values, plain.state_dict()


def train_beside_plain(rank, size, kind, name, device, steps):
    values, final = train_plainly(name, size, steps)
    model = sharded(Net(USES[name]).to(device), kind, size)
    wrapped = DistributedDataParallel(model)
    optimizers = [sw.get_fused_optimizers(model), torch.optim.SGD(sw.dense_parameters(model), 0.1)]
    batches = [[tensor.to(device) for tensor in batch_of(rank, step)] for step in range(steps)]
    with torch.no_grad():
        used = model.use(model, *batches[0])
    torch.testing.assert_close(used.cpu(), values[0][rank], atol=1e-5, rtol=1e-5)
    for batch, expected in zip(batches, values, strict=True):
        loss, used = wrapped(*batch)
        torch.testing.assert_close(used.cpu(), expected[rank], atol=1e-5, rtol=1e-5)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(sw.full_state_dict(model), final)


def train_each_use(rank, size, kind, names, device="cpu", steps=5):
    for name in names:
        try:
            train_beside_plain(rank, size, kind, name, device, steps)
        except Exception as error:
            error.add_note(f"in '{name}'")
            raise
