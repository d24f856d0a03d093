name: table
path: ???  # a file, folder or glob: CSV, TSV, JSON Lines, Parquet, Feather or a Delta table
eval_path: null  # files to evaluate on, in the format of `path`
eval_fraction: 0.1  # the last rows, held out when there is no eval_path
label: ???  # a column, or several as in [click,buy]
label_threshold: null  # a label of this or more is 1, and any other 0
label_positive: []  # the labels that are 1, as in [won,renewed]; any other is 0
per_label: {}  # as in +data.per_label.spend={kind:number}, or {threshold:4}, or {positive:[won]}
weight: null  # a column of sample weights
group: null  # a column, such as the user, within whose values AUC is also measured
time: null  # a column that orders the rows, so that the latest are held out
categorical: []  # columns of one id; if this and the next two are empty, all three are inferred
multi_valued: []  # columns with several ids in a cell
numeric: []  # columns of numbers
ignore: []  # columns that inference leaves out
columns: []  # the names of all columns, for a file without a header
separator: null  # between columns; default: whichever of , tab ; :: | space fits
value_separator: "|"  # between the ids of a multi-valued column
ids: vocabulary  # how ids become rows: vocabulary, hash, identity (as they are) or dynamic
min_count: 1  # a rarer id shares the row for unknown ids; in a dynamic table it has no row yet
max_table_rows: null  # caps a vocabulary; the rows of a hash; the capacity of a dynamic table
eviction: null  # lru or lfu: which key a full dynamic table drops; null: it is an error
expire_after: null  # a dynamic table drops a key that so many steps have not seen
transform: log  # of numbers, before they are standardised: log, sqrt or none
buckets: null  # each number also enters as an id: which of so many quantiles it lies in
per_column: {}  # exceptions, as in +data.per_column.user={ids:hash,max_table_rows:100000}
skip_malformed: false  # true: leave bad rows out, and count them
cache_dir: null  # for prepared data; default: ~/.cache/shardwright
