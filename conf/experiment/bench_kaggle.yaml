# @package _global_
# 100 steps of criteo_kaggle, with no checkpoint.
defaults:
  - criteo_kaggle
  - _self_

train:
  max_steps: 100
checkpoint:
  keep: 0
