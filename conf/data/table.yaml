name: table
path: ???  # a file, folder or glob: CSV, TSV, gzip or Parquet
eval_path: null
eval_fraction: 0.1  # the last rows, held out when there is no eval_path
label: ???
categorical: []
multi_valued: []
numeric: []
value_separator: "|"  # between the ids of a multi-valued column
min_count: 1  # a rarer id shares the row for unknown ids
cache_dir: null  # for prepared data; default: ~/.cache/shardwright
