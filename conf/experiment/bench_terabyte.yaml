# @package _global_
# bench_kaggle with MLPerf DLRM's layers, and tables of at most a million rows.
defaults:
  - bench_kaggle
  - _self_

data:
  max_table_rows: 1000000
model:
  dim: 128
  bottom: [512, 256]
  top: [1024, 1024, 512, 256]
