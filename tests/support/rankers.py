"""Models as users write them, for `model._target_=tests.support.rankers.NAME`."""

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw


class Mixed(nn.Module):
    """Two collections, plain modules with first values of their own, and a dict of outputs."""

    def __init__(self, features, hidden=8):
        super().__init__()
        first, second, *_ = self.ids = features.ids
        self.labels = [label.name for label in features.labels]
        self.narrow = sw.EmbeddingBagCollection(features.tables(3)[:1])
        self.wide = sw.EmbeddingBagCollection(features.tables(5)[1:])
        self.user = nn.Embedding(first.rows, 4)
        self.tags = nn.EmbeddingBag(second.rows, 2, mode="mean", include_last_offset=True)
        nn.init.normal_(self.user.weight, std=0.05)
        self.tags.weight.data.fill_(0.25)
        width = features.numeric + 3 + 5 * (len(self.ids) - 1) + 4 + 2
        self.layers = nn.Sequential(nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.Tanh())
        self.heads = nn.Parameter(torch.randn(hidden, len(self.labels)) / 4)

    def forward(self, batch):
        users = batch.ids[self.ids[0].name]
        tags = batch.ids[self.ids[1].name]
        vectors = [self.narrow(batch.ids), self.wide(batch.ids), self.user(users.values())]
        vectors += [self.tags(tags.values(), tags.offsets()), batch.numeric]
        vectors[0] = vectors[0] + torch.zeros(len(batch.numeric), 1)  # `len` must survive export
        outputs = self.layers(torch.cat(vectors, 1)) @ self.heads
        return dict(zip(self.labels, outputs.unbind(1), strict=True))


class OnTorchRec(nn.Module):
    def __init__(self, features):
        import torchrec

        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(
                table.rows, table.dim, table.name, feature_names=list(table.features)
            )
            for table in features.tables(4)
        ]
        self.bags = torchrec.EmbeddingBagCollection(tables)
        self.output = nn.Linear(4 * len(features.ids), len(features.labels))

    def forward(self, batch):
        import torchrec

        ids = batch.ids
        keyed = torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), lengths=ids.lengths())
        return self.output(self.bags(keyed).values())


class WideAndDeep(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.wide = sw.EmbeddingBagCollection(features.tables(1))
        self.deep = sw.EmbeddingBagCollection(features.tables(4))
        self.output = nn.Linear(4 * len(features.ids), len(features.labels))

    def forward(self, batch):
        return self.wide(batch.ids).sum(1, keepdim=True) + self.output(self.deep(batch.ids))


class Tied(nn.Module):
    """One table gets its values by assignment, and is a layer's weight too. One is frozen."""

    def __init__(self, features):
        super().__init__()
        self.key = features.ids[0].name
        rows = features.ids[0].rows
        self.user = nn.Embedding(rows, 4)
        self.user.weight.data = torch.linspace(-1, 1, 4 * rows).view(rows, 4)
        self.frozen = nn.Embedding.from_pretrained(torch.randn(rows, 4))
        self.mix = nn.Linear(4, 4)
        self.likeness = nn.Linear(4, rows, bias=False)
        self.likeness.weight = self.user.weight

    def forward(self, batch):
        ids = batch.ids[self.key].values()
        return self.likeness(self.mix(self.user(ids) + self.frozen(ids))).mean(1)


class History(nn.Module):
    """It reads a table of positions whole, and has a parameter of integers."""

    def __init__(self, features):
        super().__init__()
        self.tags = nn.Embedding(next(f.rows for f in features.ids if f.name == "tags"), 4)
        self.positions = nn.Embedding(9, 4)
        self.order = nn.Parameter(torch.tensor([1, 0, 3, 2]), requires_grad=False)
        self.output = nn.Linear(4, len(features.labels))

    def forward(self, batch):
        tags = batch.ids["tags"]
        vectors = (self.tags(tags.to_padded_dense(9)) + self.positions.weight).tanh()
        is_id = torch.arange(9) < tags.lengths()[:, None]
        return self.output((vectors * is_id[..., None]).sum(1)[:, self.order])


class Wide(nn.Module):
    """Its activations outweigh all else."""

    def __init__(self, features, width):
        super().__init__()
        self.bags = sw.EmbeddingBagCollection(features.tables(8))
        layers = [nn.Linear(8 * len(features.ids), width), nn.GELU(), nn.LayerNorm(width)]
        self.layers = nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 1))

    def forward(self, batch):
        return self.layers(self.bags(batch.ids))[:, 0]


class Faulty(Wide):
    def __init__(self, features, fault):
        super().__init__(features, 4)
        self.fault = fault
        if fault == "constructor" or (fault == "rank" and dist.get_rank() == 1):
            raise KeyError("no such layer")
        if fault == "idle":
            self.spare = nn.Linear(2, 2)

    def forward(self, batch):
        outputs = super().forward(batch)
        if self.fault == "view":
            return outputs.view(len(outputs), -1)
        if self.fault == "sigmoid":
            return {"label": outputs.sigmoid()[:, None]}
        if self.fault == "forward":
            return outputs @ torch.ones(3, 3)
        return outputs.expand(2, -1) if self.fault == "shape" else outputs


class Robust(sw.CustomTask):
    """An absolute error for each label, outputs as they are, and a metric that needs all rows."""

    target_metric = "median"
    higher_is_better = False

    def __init__(self, features, scale=1.0):
        self.scale = scale

    def losses(self, outputs, labels):
        return (self.scale * outputs - labels).abs()

    def predictions(self, outputs):
        return self.scale * outputs

    def metrics(self, predictions, labels, weights, groups):
        errors = (predictions - labels).abs()
        return {"median": errors.nanmedian(), "last": errors[-1, 0], "undefined": float("nan")}


class Summed(sw.CustomTask):
    def losses(self, outputs, labels):
        return super().losses(outputs, labels).sum()


class Uncertain(sw.CustomTask):
    def __init__(self, features):
        self.log_variances = nn.Parameter(torch.zeros(len(features.labels)))
        self.layer = nn.Linear(1, 1, bias=False)
        self.factors = torch.ones(1)


class OnSequences(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.sequences = sw.EmbeddingCollection(features.tables(4))
        self.output = nn.Linear(2 * 4 * len(features.ids), len(features.labels))

    def forward(self, batch):
        padded = [vectors.to_padded_dense(2) for vectors in self.sequences(batch.ids).values()]
        return self.output(torch.cat(padded, 1).flatten(1))
