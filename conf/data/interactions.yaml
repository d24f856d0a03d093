name: interactions
path: ???  # a file, folder or glob, in any format of data=table, with a row for each interaction
user: user_id  # the column of users
item: item_id  # the column of items
time: null  # a column that orders each user's rows; default: their order in the files
eval_path: null  # interactions to hold out; default: each user's last item
eval_fraction: null  # in place of that, hold out this share of the latest rows; 0 holds out none
validation_users: 25000  # at most so many users keep one more item apart, for early stopping
user_features: []  # columns that describe the user
item_features: []  # columns that describe the item
numeric: []  # those of the features that are numbers; the others hold one or more ids
user_path: null  # a file with a row for each user, if their features are not in the log
item_path: null  # the same for items, which all join the catalogue
columns: []  # the names of all columns, for a log without a header
separator: null  # between columns; default: whichever of , tab ; :: | space fits
value_separator: "|"  # between the ids of a feature
skip_malformed: false  # true: leave bad rows out, and count them
cache_dir: null  # for prepared data; default: ~/.cache/shardwright
