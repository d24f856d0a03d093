seed: 0
run_dir: dynamic/run
input: null
to: null
kernel: auto
runtime: native
output: text
data:
  path: rows.csv
  eval_path: null
  eval_fraction: 0.1
  cache_dir: cache
  name: table
  ids: vocabulary
  min_count: 1
  max_table_rows: null
  eviction: null
  transform: log
  per_column:
    mobile:
      ids: hash
      min_count: null
      max_table_rows: 13
      eviction: null
      table: null
      value_separator: null
      transform: null
      buckets: null
    user_id:
      ids: dynamic
      min_count: 2
      max_table_rows: null
      eviction: null
      table: null
      value_separator: null
      transform: null
      buckets: null
    returning:
      ids: dynamic
      min_count: null
      max_table_rows: null
      eviction: null
      table: null
      value_separator: null
      transform: null
      buckets: null
  skip_malformed: false
  label: label
  label_threshold: null
  weight: null
  categorical: []
  multi_valued: []
  numeric: []
  ignore: []
  columns: []
  separator: null
  value_separator: '|'
model:
  dim: 4
  bottom: []
  top:
  - 4
  pooling: sum
  init_std: 0.3
  name: dlrm
train:
  batch_size: 20
  accumulation_steps: 1
  epochs: 2
  max_steps: null
  shuffle: true
  clip_norm: null
  precision: fp32
  dense_precision: fp32
  table_precision: fp32
  exchange_precision: fp32
  log_every: 1
  eval_every: null
  target: null
optim:
  dense:
    lr: 0.002
    weight_decay: 0.0
    eps: 0.001
    betas: null
    momentum: null
    name: adam
  tables:
    lr: 0.02
    weight_decay: 0.0
    eps: 0.001
    betas: null
    momentum: null
    name: rowwise_adagrad
    lazy: null
    dense_rows: null
  per_table: {}
  schedule:
    warmup_steps: 0
    decay: constant
    power: 1.0
checkpoint:
  every_steps: 1000
  keep: 2
  initial: false
  background: false
  warm_start: null
  tables: {}
watch:
  tensorboard: false
  port: null
  host: 127.0.0.1
  trace_steps: 0
planner:
  sharding: row_wise
  constraints: {}
  plan: null
  tables: null
  batch_per_rank: null
cluster:
  world_size: 2
  ranks_per_host: null
  memory_per_rank:
  - 2147483648
  disk_per_rank: null
  disk_dir: null
  hardware: null
  device: cpu
  backend: null
  threads_per_rank: null
  timeout_seconds: 600.0
