"""Commands on a saved run: evaluate, predict, recommend and export."""
