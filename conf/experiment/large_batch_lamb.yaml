# @package _global_
# LAMB at batch 16,384, reached by accumulation. Tuned on MovieTweetings: see docs/optimizers.md.
train:
  batch_size: 16384
  accumulation_steps: 8
  epochs: 10
optim:
  dense: {name: lamb, lr: 0.03}
  tables: {name: lamb, lr: 0.1, eps: 1.0e-4}
  schedule: {decay: polynomial}
