"""Public functions on a whole model: `shard`, `plan`, `get_fused_optimizers` and clipping."""
