name: deepfm
_target_: shardwright.trainer.tasks.click.model.DeepFm
dim: 16  # of every table, and of the bottom MLP's output
dims: {}  # exceptions to `dim`, as in +model.dims.user_id=64
bottom: [64]  # hidden layers over the numeric features
top: [128, 64]  # hidden layers over all vectors, beside the factorisation machine
pooling: sum  # of a multi-valued feature: sum or mean
init_std: 0.01  # the deviation of the tables' initial values
linear: true  # add a weight for each id, in tables NAME_linear, and for each number
