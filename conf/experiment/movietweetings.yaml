# @package _global_
# For MovieTweetings' ratings, given as data.path. Chosen on a validation split: benchmarks/tuning.py.
defaults:
  - override /data: table

data:
  label: label
  categorical: [user_id, movie_id]
  multi_valued: [genres]
  numeric: [year]
  min_count: 2
train:
  epochs: 2
optim:
  tables: {lr: 0.01}
