name: criteo
path: ???  # a file, folder or glob of raw Criteo TSV, gzipped or not
eval_path: null
eval_fraction: 0.1  # the last rows, held out when there is no eval_path
min_count: 3  # a rarer id shares the row for unknown ids
cache_dir: null  # for prepared data; default: ~/.cache/shardwright
