"""What is trained. A task gives the loop its model, batches, losses and metrics."""
