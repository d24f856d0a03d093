"""What glibc's malloc makes of the tensors that a CPU rank allocates and frees in each pass.

A large block is mapped anew each time: it leaves no hole, but its pages must be faulted in. The
others share a heap that never shrinks, where one size seldom fits the hole that another left.
"""

from shardwright.planner.specs.job import Job

_MAPPED_FROM = 2**25  # bytes

_LOGIT_HOLES = 5.0  # for each byte of logits, whose size varies from pass to pass
_HOLE_SHARE = 0.15  # of all bytes that a pass takes from the heap
_LARGEST_HOLES = 0.5  # for each byte of its largest block
_MESSAGE_HOLES = 0.5  # messages vary in size with the distinct ids, and seldom exceed the output
_UNKNOWN_BUFFERS = 4  # as large as the lookups' output, for a model that lists none


def mapped_bytes(job: Job, samples: float) -> float:
    """Of the pages that a pass faults in."""
    return sum(size for size in _blocks(job, samples) if size >= _MAPPED_FROM)


def hole_bytes(job: Job, samples: int, world_size: int) -> float:
    blocks = [size for size in _blocks(job, samples) if size < _MAPPED_FROM]
    holes = _HOLE_SHARE * sum(blocks) + _LARGEST_HOLES * max(blocks, default=0)
    for table in job.tables:
        logit_bytes = 4 * samples * table.projected * table.rows
        if not table.summed_logits and logit_bytes < _MAPPED_FROM:
            holes += _LOGIT_HOLES * logit_bytes
    if world_size > 1:
        holes += _MESSAGE_HOLES * min(4 * samples * job.outputs, _MAPPED_FROM)
    return holes


def _blocks(job: Job, samples: float) -> list[float]:
    dense = job.dense
    output = 4 * job.outputs
    # The output and its gradient, and a message of each.
    sample_bytes = [*[output] * 4, *(dense.buffers or [output] * _UNKNOWN_BUFFERS)]
    # A weight's gradient. Our MLP kernels also pack the weight, forward and backward.
    weight_bytes = [4 * values for values in dense.sizes] * (3 if dense.mlp_flops else 1)
    return [samples * size for size in sample_bytes] + weight_bytes
