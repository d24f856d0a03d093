"""Optimizers for the unsharded model, in plain PyTorch and independent of ours."""

import torch


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, eps=1e-10, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                grad = p.grad + group["weight_decay"] * p
                total = self.state[p].setdefault("sum", torch.zeros(len(p), 1, dtype=p.dtype))
                total += grad.square().mean(1, keepdim=True)
                p -= group["lr"] * grad / (total.sqrt() + group["eps"])


class Lamb(torch.optim.Optimizer):
    """With `touched` (a dict from parameter to rows), only those rows move."""

    def __init__(self, params, lr, eps=1e-6, weight_decay=0.0, betas=(0.9, 0.999), touched=None):
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.betas, self.touched = betas, touched

    @torch.no_grad()
    def step(self):
        b1, b2 = self.betas
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                t = state["t"] = state.get("t", 0) + 1
                m, v = (state.setdefault(key, torch.zeros_like(p)) for key in "mv")
                rows = ... if self.touched is None else self.touched[p]
                m[rows] = b1 * m[rows] + (1 - b1) * p.grad[rows]
                v[rows] = b2 * v[rows] + (1 - b2) * p.grad[rows] ** 2
                update = m[rows] / (1 - b1**t) / ((v[rows] / (1 - b2**t)).sqrt() + group["eps"])
                update += group["weight_decay"] * p[rows]
                trust = p.norm() / update.norm() if p.norm() > 0 and update.norm() > 0 else 1
                p[rows] -= group["lr"] * trust * update


class SparseAdam(torch.optim.SparseAdam):
    """torch's own, given the dense gradient's `touched` rows as a sparse gradient."""

    def __init__(self, params, touched, **settings):
        super().__init__(params, **settings)
        self.touched = touched

    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            rows = self.touched[p]
            p.grad = torch.sparse_coo_tensor(
                rows[None], p.grad[rows], p.shape, check_invariants=True
            )
        super().step()


def table_optimizer(params, name, settings, touched=None):
    """What `TableOptimizer(name, **settings)` must equal. The caller fills `touched` each step."""
    settings = dict(settings)
    lazy = settings.pop("lazy", name in ("adam", "lamb"))
    settings.pop("dense_rows", None)
    if name == "lamb":
        return Lamb(params, touched=touched if lazy else None, **settings)
    if name == "adam" and lazy:
        return SparseAdam(params, touched, **settings)
    classes = {
        "sgd": torch.optim.SGD,
        "adagrad": torch.optim.Adagrad,
        "rowwise_adagrad": RowwiseAdagrad,
        "adam": torch.optim.Adam,
    }
    return classes[name](params, **settings)


def assert_same_state(actual, expected, atol=1e-5):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        torch.testing.assert_close(
            actual[key], value, atol=atol, rtol=0, msg=lambda m, k=key: f"{k}: {m}"
        )


def flat_scores(scores):
    """An evaluation's nested scores by their paths, since `pytest.approx` takes no nesting."""
    leaves, _ = torch.utils._pytree.tree_flatten_with_path(scores)
    return {torch.utils._pytree.keystr(path): value for path, value in leaves}
