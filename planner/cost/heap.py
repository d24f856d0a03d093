"""What glibc's malloc makes of the tensors that a CPU rank allocates and frees in each pass.

A large block is mapped anew each time: it leaves no hole, but its pages must be faulted in. The
others share a heap that never shrinks. The shares of holes are fitted: see docs/benchmarks.md.
"""

from collections import Counter

from shardwright.planner.specs.job import Job

_MAPPED_FROM = 2**25  # bytes

_HOLE_SHARE = 0.04  # of all bytes that a pass takes from the heap
_IDLE_SHARE = 0.35  # the same if the lookups' output is mapped: the heap lies idle at that peak
# An aligned block needs a hole a little larger than itself, so it cannot take the place of another
# of its size. That shows once a pass has more than a few of one size, unless scratch fills them.
_FEW_OF_A_SIZE = 6
_REPEAT_SHARE = 0.4
_LOGIT_HOLES = 1.5  # for each byte of logits, whose size varies from pass to pass
_BAND_ROWS = 128  # of a product, which the kernels sum in their scratch
_PORTABLE_BUFFERS = 8  # as large as the lookups' output, where torch's ops replace our kernels
_ACTIVATION_SHARE = 0.08  # for a model that lists no buffers


def mapped_bytes(job: Job, samples: float) -> float:
    """Of the pages that a pass faults in."""
    blocks = _tensors(job, samples) + _other_blocks(job, samples)
    return sum(size for size in blocks if size >= _MAPPED_FROM)


def hole_bytes(job: Job, samples: int) -> float:
    tensors = Counter(size for size in _tensors(job, samples) if size < _MAPPED_FROM)
    others = sum(size for size in _other_blocks(job, samples) if size < _MAPPED_FROM)
    share = _IDLE_SHARE if 4 * samples * job.outputs >= _MAPPED_FROM else _HOLE_SHARE
    holes = share * (sum(tensors.elements()) + others)
    repeats = sum(size * max(0, count - _FEW_OF_A_SIZE) for size, count in tensors.items())
    holes += _REPEAT_SHARE * max(0, repeats - samples * sum(job.dense.scratch))
    if not job.dense.buffers:
        holes += _ACTIVATION_SHARE * samples * job.dense.activation_bytes
    for table in job.tables:
        logit_bytes = 4 * samples * table.projected * table.rows
        if not table.summed_logits and logit_bytes < _MAPPED_FROM:
            holes += _LOGIT_HOLES * logit_bytes
    return holes


def scratch_bytes(job: Job, samples: int) -> float:
    """Our MLP kernels' packed weight, less a mapped block's pages that are not yet faulted in."""
    dense = job.dense
    if not dense.scratch:
        return 0
    is_mapped = samples * max(dense.scratch) >= _MAPPED_FROM
    unfilled = max(0, samples - _BAND_ROWS) * dense.early_bytes if is_mapped else 0
    return 4 * max(dense.sizes) - unfilled


def _tensors(job: Job, samples: float) -> list[float]:
    """The lookups' output and its gradient, a message of each, and the dense model's tensors."""
    dense = job.dense
    copies = 4 if job.compiled_router else 4 + _PORTABLE_BUFFERS
    sample_bytes = [4 * job.outputs] * copies + list(dense.buffers)
    return [samples * size for size in sample_bytes]


def _other_blocks(job: Job, samples: float) -> list[float]:
    """The weights' gradients, and what our MLP kernels pack: also each weight, twice."""
    dense = job.dense
    weights = [4.0 * values for values in dense.sizes] * (3 if dense.scratch else 1)
    return [samples * size for size in dense.scratch] + weights
