"""Checkpoints that load at any world size: safetensors files and a JSON manifest, no pickles."""
