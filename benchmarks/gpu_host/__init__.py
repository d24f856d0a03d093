"""One command that checks and times Shardwright on a host with a GPU. See docs/gpu.md."""
