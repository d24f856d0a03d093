# @package _global_
# mlperf_dlrm_v1 at a large batch: LAMB, and every table split by columns over the ranks.
defaults:
  - mlperf_dlrm_v1
  - _self_

train:
  batch_size: 262144
optim:
  dense: {name: lamb, lr: 0.01}
  tables: {name: lamb, lr: 0.01}
  schedule: {warmup_steps: 2000, decay: polynomial, power: 2.0}
planner:
  sharding: column_wise
