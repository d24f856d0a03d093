# Synthetic ids, in tables of the sizes of MLPerf DLRM v1's.
defaults:
  - synthetic

rows: 4195197692
eval_fraction: 0.000001
table_rows: [39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10,
             2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36]
