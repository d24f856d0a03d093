# @package _global_
model:
  name: bert
  size: tiny  # tiny, base or large
  pretrained: null  # a Hugging Face name or folder to start from, in place of a size
  dropout: null  # default: 0 for tiny, else the model's own
train:
  batch_size: 64
  epochs: 6
  clip_norm: 1.0
optim:
  dense: {name: lamb, lr: 0.01, weight_decay: 0.01}
  tables: {name: lamb, lr: 0.01, weight_decay: 0.01, lazy: false}
  schedule: {warmup_steps: 100, decay: polynomial}
