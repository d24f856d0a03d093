# @package _global_
# MLPerf's DLRM-DCNv2 on multi-hot Criteo Terabyte. For the real rows, add data=criteo data.path=...
defaults:
  - override /data: synthetic_multihot
  - override /model: dcnv2

data:
  max_table_rows: 40000000
model:
  dim: 128
  bottom: [512, 256]
  cross_layers: 3
  cross_rank: 512
  top: [1024, 1024, 512, 256]
train:
  batch_size: 65536
  target: 0.80275
optim:
  dense: {name: adagrad, lr: 0.004, eps: 1.0e-8}
  tables: {name: adagrad, lr: 0.004, eps: 1.0e-8}
