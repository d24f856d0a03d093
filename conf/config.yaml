defaults:
  - _self_
  - data: synthetic
  - model: dlrm

seed: 0  # of the initial weights and the order of rows
run_dir: null  # default: runs/DATE-TIME; the same command with the same run_dir resumes
input: null  # for `evaluate` and `predict`: new rows, not those held out; for `recommend`: users
input_cache_dir: null  # where those commands prepare rows; default: the run's data.cache_dir
to: null  # for `predict`, `recommend`, `export` and `report`: where to write; default: in run_dir
k: 10  # for `recommend`: the items for each user
kernel: auto  # auto: the fastest that is built; fbgemm or triton: those for tables; portable: plain torch
runtime: native  # or torchrec: our plan on TorchRec's own sharded modules
output: text  # what `plan` and `evaluate` print: text, json or html

task:
  _target_: null  # your own losses and metrics, as my_pkg.Focal; its keys as in +task.gamma=2

train:
  batch_size: 256  # samples in an optimizer step, over all ranks and accumulation steps
  accumulation_steps: 1  # forward passes that a step is split into
  epochs: 1  # passes over the training rows
  max_steps: null  # when set, it overrides epochs
  shuffle: true
  clip_norm: null  # scale the gradients down to this norm, taken over all of them together
  precision: fp32  # of dense compute: fp32, bf16, or fp16 with loss scaling
  dense_precision: fp32  # of dense weights: fp32, or bf16 with a split master copy
  table_precision: fp32  # the same for tables
  exchange_precision: fp32  # of embeddings and their gradients between ranks: fp32 or bf16
  tf32: false  # let a GPU round the inputs of fp32 matrix products to TF32, for speed
  compile: false  # torch.compile for the dense layers of training steps
  streams: false  # own GPU streams for copies and the next batch's ids; not yet run on a card
  fsdp: false  # shard the dense layers too, with FSDP2: less memory a rank, and more traffic
  log_every: 10  # steps between lines of progress
  eval_every: null  # steps between evaluations; there is always one at the end
  target: null  # stop at this AUC; with a number as a label, loss; BERT: accuracy; retrieval: ndcg@20
  patience: null  # stop after this many evaluations in a row that do not beat the best
  label_weights: {}  # each label's factor in the loss, as in +train.label_weights.buy=2; default: 1

optim:
  dense:  # for all weights outside the tables
    name: adam  # sgd, adagrad, adam, adamw or lamb
    lr: 0.002
    weight_decay: 0.0
    eps: null  # null: the optimizer's own default
    betas: null  # of adam, adamw and lamb
    momentum: null  # of sgd
  tables:  # for the embedding tables
    name: rowwise_adagrad  # sgd, adagrad, rowwise_adagrad, adam or lamb
    lr: 0.02
    weight_decay: 0.0
    eps: null  # null: the optimizer's own default
    betas: null  # of adam and lamb
    momentum: null  # of sgd
    lazy: null  # true: a step moves the rows looked up; false: all rows
    dense_rows: null  # tables of up to this many rows sum gradients densely; default: 4096
  per_table: {}  # exceptions to `tables`, as in +optim.per_table.user_id={name:adam,lr:0.01}
  schedule:  # scales all rates
    warmup_steps: 0  # steps in which the rates rise to their full values
    decay: constant  # constant, or polynomial: to 0 at the end of the run
    power: 1.0  # of the polynomial; 1 is a straight line

tune:  # the budget of `tune`; with neither: 60 trials or 2 minutes, and 14 a million rows
  trials: null  # alone, it gives a search that repeats for a seed
  minutes: null  # of the whole command, the final run included

checkpoint:
  every_steps: 1000  # also at the end, at a best evaluation, and on SIGTERM or Ctrl-C
  keep: 2  # the last ones, beside the best; 0 saves none
  initial: false  # also save, and keep, one before step 1
  background: false  # write a copy while training goes on, for twice the memory
  warm_start: null  # a run or checkpoint whose weights and vocabularies to start from
  continue_from: null  # a run to go on from, on new data: with its optimizer state, and new ids too
  mirror: null  # a URL such as s3://bucket/run, which gets each checkpoint and is resumed from
  tables: {}  # first values from .npy or safetensors, as in +checkpoint.tables.user_id=users.npy

export:
  precision: null  # of tables: fp32, bf16 or int8; default: that of `since`, or fp32
  since: null  # an earlier export: write only what has changed

watch:
  tensorboard: true  # events in run_dir/tensorboard
  port: null  # serve /health, /status and /metrics from rank 0; 0 picks a free port
  host: 127.0.0.1  # the address at which `port` is served
  stall_seconds: null  # /health fails after so long without a step; default: from the steps so far
  trace_steps: 0  # write a torch.profiler trace of this many steps to run_dir/trace_RANK.json

planner:
  sharding: auto  # auto, table_wise, row_wise, column_wise, grid or replicated
  constraints: {}  # by table, as in +planner.constraints.user_id={sharding:row_wise,ranks:[0,1]}
  plan: null  # a saved plan to use
  tables: null  # for `plan`: a JSON, YAML or CSV file of tables, in place of the model's
  batch_per_rank: null  # for `plan`, in place of train.batch_size; default with `tables`: 512
  dense: null  # with `tables`: count the dense part of the model too; default: if a model is given
  explain: null  # for `plan`: a table whose layout to show beside the runners-up

cluster:
  world_size: null  # default: torchrun's, or 1; auto: the least that fits, in whole hosts; [2,4,8]: compare plans
  replicas: 1  # copies of the tables, each sharded over world_size / replicas consecutive ranks
  ranks_per_host: null  # default: torchrun's, or all ranks
  memory_per_rank: null  # as 16GiB, bytes, or a list by rank; default: the device's, or a share of the host's
  reserve: null  # the share of it that a plan leaves free if it can; default: 0.1 on a GPU, else 0
  host_memory_per_rank: null  # behind an accelerator, for tables too large for it; default: 90% of a share
  disk_per_rank: null  # as 200GiB: tables that do not fit in memory may then lie on disk
  disk_dir: null  # a folder on local disk for them; default: ~/.cache/shardwright
  hardware: null  # a file from `calibrate`, or cpu, v100_32gb, a100_80gb or h100_80gb
  device: cpu  # cpu, or an accelerator such as cuda
  backend: null  # default: torch's choice for the device
  threads_per_rank: null  # default: an equal share of the host's cores, or of its CPU quota
  timeout_seconds: 600  # how long a rank waits for the others
