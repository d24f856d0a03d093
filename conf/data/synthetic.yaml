name: synthetic
rows: 200000  # samples to generate
eval_fraction: 0.1  # the share of them that is held out
numeric_features: 13
table_rows: [200000, 50000, 20000, 5000, 1000, 300, 40, 6]  # one number for each table
max_table_rows: null  # caps every table
ids: identity  # or dynamic: the ids are the keys of dynamic tables
ids_per_sample: 1  # one number, or one for each table
