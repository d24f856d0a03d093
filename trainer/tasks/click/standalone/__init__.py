"""The parts of an export's predict.py. They may import torch, safetensors and each other alone."""

PARTS = ("cells", "table_rows", "network", "features", "model", "command")  # in the script's order
