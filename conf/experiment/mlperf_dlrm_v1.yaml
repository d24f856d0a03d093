# @package _global_
# MLPerf's DLRM on Criteo Terabyte. For the real rows, add data=criteo data.path=...
defaults:
  - override /data: synthetic_terabyte

data:
  max_table_rows: 40000000
model:
  dim: 128
  bottom: [512, 256]
  top: [1024, 1024, 512, 256]
train:
  batch_size: 2048
  target: 0.8025
optim:
  dense: {name: sgd, lr: 1.0}
  tables: {name: sgd, lr: 1.0}
