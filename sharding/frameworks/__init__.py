"""What Lightning, Accelerate and the Trainer of transformers need to train a sharded model."""
