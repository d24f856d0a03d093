"""Sharded embedding modules and their optimizers."""
