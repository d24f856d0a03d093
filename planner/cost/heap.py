"""What glibc's malloc makes of the tensors that a CPU rank allocates and frees in each pass.

A large block is mapped anew each time: it leaves no hole, but its pages must be faulted in. The
others share a heap that never shrinks. The shares of holes are fitted: see docs/benchmarks.md.
"""

from collections import Counter

from shardwright.planner.cost.traffic import writes_in_place
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import MOST_HELD_PASSES, Job

MAPPED_FROM = 2**25  # bytes: the most that glibc accepts, and what the trainer sets

_HOLE_SHARE = 0.04  # of all bytes that a pass takes from the heap
_IDLE_SHARE = 0.35  # the same if the lookups' output is mapped: the heap lies idle at that peak
# An aligned block needs a hole a little larger than itself, so it cannot take the place of another
# of its size. That shows once a pass has more than a few of one size.
_FEW_OF_A_SIZE = 6
_REPEAT_SHARE = 0.4
_LOGIT_HOLES = 1.5  # for each byte of logits, whose size varies from pass to pass
_SLAB_SAMPLES = 256  # that our MLP kernels work on at a time
_PORTABLE_BUFFERS = 8  # as large as the lookups' output, where torch's ops replace our kernels
_ACTIVATION_SHARE = 0.08  # for a model that lists no buffers


def mapped_bytes(job: Job, cluster: Cluster, samples: float) -> float:
    """Of the pages that a pass faults in."""
    blocks = _tensors(job, cluster, samples) + _gradient_blocks(job)
    return sum(size for size in blocks if size >= MAPPED_FROM)


def hole_bytes(job: Job, cluster: Cluster, samples: int) -> float:
    tensors = Counter(size for size in _tensors(job, cluster, samples) if size < MAPPED_FROM)
    others = sum(size for size in _gradient_blocks(job) if size < MAPPED_FROM)
    share = _IDLE_SHARE if 4 * samples * job.outputs >= MAPPED_FROM else _HOLE_SHARE
    holes = share * (sum(tensors.elements()) + others)
    repeats = sum(size * max(0, count - _FEW_OF_A_SIZE) for size, count in tensors.items())
    holes += _REPEAT_SHARE * (repeats + _held_bytes(job, cluster, samples))
    if not job.dense.buffers:
        holes += _ACTIVATION_SHARE * samples * job.dense.activation_bytes
    for table in job.tables:
        logit_bytes = 4 * samples * table.projected * table.rows
        if not table.summed_logits and logit_bytes < MAPPED_FROM:
            holes += _LOGIT_HOLES * logit_bytes
    return holes


def _held_bytes(job: Job, cluster: Cluster, samples: int) -> float:
    """Of the gradients that a lone rank holds on the heap from earlier passes: all of one size."""
    size = 4 * samples * job.outputs
    holds = job.fused_kernels and job.holds_passes and cluster.world_size == 1
    earlier = min(job.accumulation_steps, MOST_HELD_PASSES) - 1
    return earlier * size if holds and size < MAPPED_FROM else 0


def scratch_bytes(job: Job, samples: int) -> float:
    """Our MLP kernels' gradient of a layer's output, and its transpose."""
    return 2 * min(samples, _SLAB_SAMPLES) * max(job.dense.scratch, default=0)


def _tensors(job: Job, cluster: Cluster, samples: float) -> list[float]:
    """The lookups' output and its gradient, a message of each, and the dense model's tensors."""
    dense = job.dense
    copies = 2 if writes_in_place(job, cluster) else 4
    if not job.compiled_router:
        copies += _PORTABLE_BUFFERS
    sample_bytes = [4 * job.outputs] * copies + list(dense.buffers)
    return [samples * size for size in sample_bytes]


def _gradient_blocks(job: Job) -> list[float]:
    """The dense weights' gradients."""
    return [4.0 * values for values in job.dense.sizes]
