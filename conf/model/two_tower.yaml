# @package _global_
model:
  name: two_tower
  dim: 256  # of every table, and of the vectors that are compared
  history: 100  # the most items of a user that a query is made from
  hidden: []  # layers of an MLP that each tower adds to its sum of vectors
  temperature: 0.09  # a logit is a cosine divided by this
  negatives: 1024  # drawn from the catalogue for each step, besides the step's own items
  dropout: 0.3  # the chance that training leaves out an item of a history
  id_dropout: 1.0  # the chance that it leaves out the user's id; below 1, each user has a vector
  init_std: 0.01
train:
  batch_size: 2048
  epochs: 8
  patience: 3
optim:
  dense: {lr: 0.001}
  tables: {lr: 0.05}
  schedule: {decay: polynomial}
