# @package _global_
defaults:
  - criteo_kaggle
  - _self_

train:
  max_steps: 100
checkpoint:
  keep: 0
