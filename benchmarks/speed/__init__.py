"""`make bench`: our speed on CPUs, beside TorchRec's, an earlier version's, and the floor."""
