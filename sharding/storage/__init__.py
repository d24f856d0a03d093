"""Shards whose rows have no fixed place in memory: dynamic tables, and cached ones."""
