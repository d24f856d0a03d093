# @package _global_
# bench_kaggle at a small batch.
defaults:
  - bench_kaggle
  - _self_

train:
  batch_size: 128
