"""Collectives over a process group. The rest of `sharding/` sends only through these."""
