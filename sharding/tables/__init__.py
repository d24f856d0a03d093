"""A table on one rank: its shards, their memory, initial values and gradients."""
