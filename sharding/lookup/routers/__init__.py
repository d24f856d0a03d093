"""Routers: they turn a batch into messages of ids, and messages of vectors into an output."""
