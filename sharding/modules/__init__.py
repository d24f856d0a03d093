"""Embedding modules: our collection, its jagged batch, and the sharded form of each module."""
