# @package _global_
# DLRM on tables of the sizes of Criteo Kaggle's, with synthetic ids.
data:
  rows: 2000000
  eval_fraction: 0.002
  table_rows: [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
               27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
model:
  dim: 16
  bottom: [512, 256, 64]
  top: [512, 256]
train:
  batch_size: 2048
  max_steps: 100
checkpoint:
  keep: 0
optim:
  dense: {name: adagrad, lr: 0.005}
  tables: {name: rowwise_adagrad, lr: 0.02}
