# @package _global_
# A first setting for a file of your own. `shardwright tune` finds a better one: see docs/tuning.md.
defaults:
  - override /data: table
  - override /model: dcnv2

data: {buckets: 32}
model: {dim: 8, top: [64], linear: true}
train: {batch_size: 256, epochs: 2}
optim:
  dense: {lr: 0.005, weight_decay: 1.0e-4}
  tables: {lr: 0.5, eps: 0.004}
  schedule: {decay: polynomial}
