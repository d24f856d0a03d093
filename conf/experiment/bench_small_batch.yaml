# @package _global_
defaults:
  - bench_kaggle
  - _self_

train:
  batch_size: 128
