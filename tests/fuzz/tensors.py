"""Tensors as callers may hand them over: laid out oddly, or unfit for use."""

import torch

EDGES = (-(2**63), -(2**62), -(2**31), -1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1)


def relaid(rng, tensor):
    """The same values in memory of their own: contiguous, with gaps, or at an odd address."""
    layout = rng.choice(("contiguous", "gaps", "offset"))
    if layout == "gaps":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor.clone()


def misfit(rng, tensor):
    """`tensor` with another shape, dtype, device or layout."""
    changes = (
        lambda: tensor[:-1].clone(),
        lambda: tensor[..., :-1].clone(),
        lambda: tensor[..., :0].clone(),
        lambda: torch.cat([tensor, tensor]),
        lambda: tensor[..., None].expand(*tensor.shape, rng.choice((0, 2))),
        lambda: tensor.new_zeros(()),
        lambda: tensor.new_zeros(()).expand(tensor.shape),
        lambda: tensor.to(rng.choice((torch.float16, torch.float64, torch.uint8))),
        lambda: tensor.to("meta"),
        lambda: tensor.to_sparse(),
    )
    return rng.choice(changes)()
