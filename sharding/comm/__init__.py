"""Collectives over a process group. Nothing else in `sharding/` talks to torch.distributed."""
