"""Bytes that a rank needs on an accelerator at its peak.

The allocator hands a freed block to the next tensor, so a step needs only the most of its four
moments: routing, the dense model's backward pass, the exchange of gradients, and the update. The
functions here give parts by name. `routing`, `activations`, `messages`, `new_gradients`, `update`
and `scratch` are alive in one moment or two, and the others throughout. `items` finds the peak.
"""

from collections import Counter
from typing import NamedTuple

from shardwright.planner.cost import memory, overheads
from shardwright.planner.cost.replicas import exchange_of
from shardwright.planner.cost.requests import RequestCounts
from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import MOST_HELD_PASSES, Job

ITEMS = (*memory.ITEMS, *overheads.ITEMS)
REUSED: tuple[str, ...] = ("scratch",)  # a rank works on one shard at a time

# What the allocator holds unused, as a share of the tensors that come and go. A simulation of it
# gives 0.1 for BERT, and up to 0.6 for click models.
_FRAGMENTATION = 0.35

# Bytes for each id, with Triton and with the portable kernels.
_ROUTING_BYTES = {True: 28, False: 128}  # while the sender makes requests, beyond what it keeps
_GROUPING_BYTES = {True: 56, False: 40}  # while the owner sorts them by row

# What a sender keeps for the backward pass.
_SLOT_BYTES = 36  # Triton, for each id
_TERM_BYTES = 16  # the portable router, for each addition of a vector to a bag, and for each bag

_PIECE_IDS = 32  # Triton sums this many of a row's terms into one vector


class _Gradients(NamedTuple):
    """The bytes of a shard's gradient."""

    held: float = 0  # throughout the last pass
    update: float = 0  # in the step
    scratch: float = 0  # in the step, while it works on this shard


def shard_memory(job: Job, cluster: Cluster, shard: Traffic) -> dict[str, int]:
    """The parts that a shard takes on the rank that holds it."""
    table = shard.table
    passes = job.accumulation_steps
    triton = job.compiled_router
    weights, state = memory.row_bytes(table, shard.width)
    vector = memory.vector_bytes(shard)
    ids = shard.ids / passes
    vectors = shard.vectors / passes
    bags = 8 * ids + 24 * vectors  # the requests as the kernel takes them
    message = vectors * vector  # of vectors, and later of their gradients

    held = bags
    if not triton:  # terms lie with the senders, each with about as many as an owner answers
        held += _TERM_BYTES * (shard.own.terms + shard.remote.terms) / passes
    if memory.prefetches(job, cluster):
        held += job.id_bytes * ids + 4 * vectors
    # An owner's share of everyone's logits comes on top of its own, once it is the larger.
    logits = 4 * shard.logits / passes
    own_logits = 4 * job.micro_batch / cluster.world_size * table.projected * table.rows
    held += max(0, logits - own_logits) + memory.summing_bytes(job, shard)

    messages = message
    if not triton and (cluster.world_size == 1 or shard.replicated):  # it is summed, then copied
        messages += message
    if job.wire_bytes < 4 and cluster.world_size > 1:
        messages += vectors * shard.width * job.wire_bytes
    if table.cache_rows is not None:  # rows on their way in, and those that they push out
        messages += 2 * shard.touched / passes * (weights + state)
    if shard.own != shard.usual:  # `source_memory` counts the usual requests on every rank
        messages += _source_messages(job, cluster, shard, shard.own)
        messages -= _source_messages(job, cluster, shard, shard.usual)

    gradients = _gradients(job, cluster, shard, bags, message)
    rows = memory.resident_rows(shard)
    transient = held + gradients.held + max(messages, gradients.update)
    return {
        "weights": rows * weights,
        "optimizer_state": rows * state,
        "cache": memory.cache_slots(shard) * (weights + state),
        "exchange_buffers": int(held),
        "gradients": int(gradients.held),
        "routing": int(job.id_bytes * ids + 4 * vectors),
        "messages": int(messages),
        "update": int(gradients.update),
        "scratch": int(gradients.scratch),
        "allocator": int(_FRAGMENTATION * transient),
    }


def _gradients(
    job: Job, cluster: Cluster, shard: Traffic, bags: float, message: float
) -> _Gradients:
    """`bags` and `message` are the bytes of one pass's requests, and of their gradient."""
    table = shard.table
    if table.update is None:
        return _Gradients()
    passes = job.accumulation_steps
    ids = shard.ids / passes
    vector = memory.vector_bytes(shard)
    dense = shard.rows * (vector + 4)
    by_row = shard.touched * (vector + 8)
    copied = job.replicas > 1 or (shard.replicated and cluster.world_size > 1)
    small = table.rows <= table.update.dense_rows

    held = sums = scratch = 0.0
    if table.projected and (passes > 1 or not shard.replicated):
        held = dense  # it is made while the logits' gradient is alive
    elif table.projected or (copied and small):
        sums = dense
    elif copied or passes > MOST_HELD_PASSES or not job.compiled_router:
        sums = scratch = by_row
    # Replicas exchange their rows once these are summed, and the message of gradients is freed.
    exchanging = exchange_of(job, shard).buffer_bytes(job.replicas)

    if job.compiled_router:
        waiting = min(passes, MOST_HELD_PASSES)
        held += (waiting - 1) * (bags + message)
        sorting = waiting * ids * (_GROUPING_BYTES[True] + vector / _PIECE_IDS)
        return _Gradients(held, max(message + sums + sorting, exchanging), scratch)
    if passes > 1:  # the first pass waits as it came, and the later ones are summed by row
        held += max(bags + message, sums)
    summing = message + by_row + ids * _GROUPING_BYTES[False]
    return _Gradients(held, max(message + sums, exchanging), max(summing, 2 * by_row))


def source_memory(job: Job, cluster: Cluster, shard: Traffic) -> int:
    """The `messages` that the shard adds to every rank, for what they send it and get back."""
    return 0 if shard.replicated else _source_messages(job, cluster, shard, shard.usual)


def _source_messages(job: Job, cluster: Cluster, shard: Traffic, requests: RequestCounts) -> int:
    """The bytes that a rank holds for a pass, if it makes these `requests` in a step."""
    if cluster.world_size == 1:  # the message that it sends is the one that it receives
        return 0
    vector = memory.vector_bytes(shard)
    if job.wire_bytes < 4:  # and a copy in the type that travels
        vector += job.wire_bytes * shard.width
    return int(requests.vectors * vector / job.accumulation_steps)


def common_memory(job: Job, cluster: Cluster) -> dict[str, int]:
    """The parts that every rank needs, wherever the tables go."""
    samples, ids, bags = memory.micro_batch(job, cluster)
    triton = job.compiled_router
    dense = job.dense
    prefetches = memory.prefetches(job, cluster)
    output = 4 * samples * job.outputs
    held = _SLOT_BYTES * ids if triton else _TERM_BYTES * bags
    if prefetches:
        held *= 2
    # The portable router makes the output's gradient contiguous, and then gathers from it.
    messages = output * (1 if triton else 3) + samples * dense.waiting_bytes
    activations = max(samples * dense.live_bytes + dense.parameters * dense.cast_bytes, output)
    routing = ids * _ROUTING_BYTES[triton]

    # Gradients are freed after each step, unless they lie in DistributedDataParallel's buckets.
    gradients = 0.0
    if cluster.all_ranks == 1 and job.accumulation_steps == 1:
        gradients = dense.parameters * dense.bucket_bytes
    dense_model = int(dense.parameters * dense.bytes_per_parameter - gradients)
    gathered = 0
    if dense.sharded:
        gathered = memory.fsdp_backward_bytes(job, cluster)
        at_start = memory.unsharded_dense_bytes(job) - int(activations)
        dense_model = max(memory.sharded_dense_bytes(job, cluster), at_start)
    parts = {
        "exchange_buffers": int(held),
        "dense_model": dense_model,
        "data": memory.batch_bytes(job, cluster),
        "routing": int(routing),
        "activations": int(activations),
        "messages": int(messages),
        "new_gradients": int(gradients),
        "update": dense.update_bytes,
        **overheads.device_overheads(cluster, prefetches=prefetches),
    }
    transient = max(routing, activations, messages) + gradients + gathered
    parts["allocator"] += int(_FRAGMENTATION * transient)
    return parts


def items(parts: Counter[str], source_bytes: int) -> dict[str, int]:
    """A rank's `ITEMS`. The other moments count as far as they exceed the activations."""
    activations = parts["activations"]
    messages = parts["messages"] + source_bytes + parts["new_gradients"]
    exchange = max(activations, parts["routing"], messages)
    update = max(exchange, parts["update"] + parts["scratch"] + parts["new_gradients"])
    sizes = {item: parts[item] for item in ITEMS}
    sizes["exchange_buffers"] += exchange - activations
    sizes["gradients"] += update - exchange
    return sizes
