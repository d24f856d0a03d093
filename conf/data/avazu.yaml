name: avazu
path: ???  # a file, folder or glob of Avazu's CSV
eval_path: null  # files to evaluate on, in the format of `path`
eval_fraction: 0.1  # the last rows, held out when there is no eval_path
ids: vocabulary  # how ids become rows: vocabulary, hash, identity (as they are) or dynamic
min_count: 2  # a rarer id shares the row for unknown ids; in a dynamic table it has no row yet
max_table_rows: null  # caps a vocabulary; the rows of a hash; the capacity of a dynamic table
eviction: null  # lru or lfu: which key a full dynamic table drops; null: it is an error
expire_after: null  # a dynamic table drops a key that so many steps have not seen
transform: log  # of numbers, before they are standardised: log, sqrt or none
buckets: null  # each number also enters as an id: which of so many quantiles it lies in
per_column: {}  # exceptions, as in +data.per_column.device_ip={ids:hash,max_table_rows:100000}
skip_malformed: false  # true: leave bad rows out, and count them
cache_dir: null  # for prepared data; default: ~/.cache/shardwright
