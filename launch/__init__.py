"""Command-line entry points, and the glue to torchrun."""
