# @package _global_
# The bag sizes are those of MLPerf's DLRM-DCNv2.
defaults:
  - bench_terabyte
  - _self_

data:
  ids_per_sample: [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
model:
  top: [512, 256]
