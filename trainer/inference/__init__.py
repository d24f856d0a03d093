"""Commands on a saved run: evaluate, predict and export."""
