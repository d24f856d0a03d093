defaults:
  - _self_
  - data: synthetic
  - model: dlrm

seed: 0
run_dir: null  # default: runs/DATE-TIME
kernel: auto  # auto, fbgemm or portable
output: text  # what `plan` prints: text or json

train:
  batch_size: 256  # samples in an optimizer step, over all ranks
  epochs: 1
  max_steps: null  # when set, it overrides epochs
  shuffle: true
  precision: fp32  # of dense compute: fp32 or bf16
  log_every: 10
  eval_every: null  # steps between evaluations; there is always one at the end

optim:
  dense:
    name: adam  # sgd, adagrad, adam or adamw
    lr: 0.002
    weight_decay: 0.0
    eps: null  # null: the optimizer's own default
    betas: null
    momentum: null
  tables:
    name: rowwise_adagrad  # sgd, adagrad or rowwise_adagrad
    lr: 0.02
    weight_decay: 0.0
    eps: null
    betas: null
    momentum: null
  schedule:  # scales both rates
    warmup_steps: 0
    decay: constant  # constant, or polynomial: to 0 at the end of the run
    power: 1.0

planner:
  sharding: auto  # auto, table_wise, row_wise, column_wise or replicated

cluster:
  world_size: null  # default: torchrun's, or 1
  ranks_per_host: null  # default: torchrun's, or all ranks
  memory_per_rank: null  # as 16GiB or bytes; default: an equal share of the host's
  device: cpu  # cpu, or an accelerator such as cuda
  backend: null  # default: torch's choice for the device
  threads_per_rank: null  # default: an equal share of the host's cores
  timeout_seconds: 600  # how long a rank waits for the others
