"""`shardwright tune`: a bounded search for settings, on a validation split."""
