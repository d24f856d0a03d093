# @package _global_
# DLRM at its authors' sizes for Criteo Kaggle. For the real rows, add data=criteo data.path=...
defaults:
  - override /data: synthetic_kaggle

model:
  dim: 16
  bottom: [512, 256, 64]
  top: [512, 256]
train:
  batch_size: 2048
optim:
  dense: {name: adagrad, lr: 0.005}
  tables: {name: rowwise_adagrad, lr: 0.02}
