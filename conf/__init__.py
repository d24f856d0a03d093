"""The typed schema of the config, and its Hydra YAML groups."""
