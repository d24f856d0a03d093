# @package _global_
model:
  name: sasrec
  dim: 64
  history: 50  # the most items in a sequence
  layers: 2
  heads: 2
  negatives: auto  # all: a full softmax; a number: as for two_tower; auto: by the data's size
  dropout: 0.5
  init_std: 0.02
train:
  batch_size: 256
  epochs: 20
  patience: 5
optim:
  dense: {lr: 0.003}
  tables: {lr: 0.1}
  schedule: {decay: polynomial}
