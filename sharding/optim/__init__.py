"""Optimizers for sharded tables, and those that go with them."""
