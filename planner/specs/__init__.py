"""The planner's inputs: tables, their optimizers, the batch, the cluster and its hardware."""
