# @package _global_
# For MovieTweetings' ratings, given as data.path. Chosen on validation splits.
defaults:
  - override /data: table

data:
  label: label
  categorical: [user_id, movie_id]
  multi_valued: [genres]
  numeric: [year]
  per_column: {user_id: {min_count: 2}}
model: {dim: 2, bottom: [], top: [], pooling: mean}
train: {batch_size: 1024, epochs: 8}
optim:
  dense: {lr: 0.01, weight_decay: 1.0e-3}
  tables: {lr: 0.1, weight_decay: 3.0e-4}
  schedule: {decay: polynomial}
