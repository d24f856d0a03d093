"""Our search beside TorchRec's planner: scored on its own options and costs, and timed."""

import argparse
import copy
import logging
import time
import warnings
from pathlib import Path

import torch
import torchrec
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation

from benchmarks import harness
from shardwright.conf.compose import load_config
from shardwright.planner.io.workload import read_workload
from shardwright.planner.search.problem import Item, Option, Problem
from shardwright.planner.search.solve import solve
from shardwright.trainer.catalogue import load_task_spec
from shardwright.trainer.planning import describe_cluster, plan_for

CRITEO = ("criteo_kaggle", "mlperf_dlrm_v1", "mlperf_dlrm_dcnv2")
CASES = [(name, ranks) for name in CRITEO for ranks in (8, 64)] + [("nvidia_tiny", 8)]
BATCH, PER_HOST, RESERVED = 512, 8, 0.15


def as_option(theirs) -> Option:
    """Pieces count as the largest. The plan that results is then rated by TorchRec itself."""
    seconds = max(shard.perf.total for shard in theirs.shards)
    size = max(shard.storage.hbm for shard in theirs.shards)
    if theirs.partition_by == "uniform":
        return Option(0, 0, 0, seconds, size)
    return Option(len(theirs.shards), seconds, size, one_host=theirs.partition_by == "host")


def compare(path: Path, ranks: int) -> tuple[float, float, float]:
    """TorchRec's cost, ours on the same options, and the seconds that its planner took."""
    tables = read_workload(str(path)).tables
    configs = [torchrec.EmbeddingBagConfig(t.rows, t.dim, t.name) for t in tables]
    model = torch.nn.ModuleDict({"bags": torchrec.EmbeddingBagCollection(configs, device="meta")})
    wishes = {t.name: ParameterConstraints(pooling_factors=[t.pooling]) for t in tables}
    topology = Topology(ranks, "cuda", local_world_size=PER_HOST)
    sharders, reservation = (
        [EmbeddingBagCollectionSharder()],
        HeuristicalStorageReservation(RESERVED),
    )
    started = time.perf_counter()
    planner = EmbeddingShardingPlanner(
        topology, BATCH, storage_reservation=reservation, constraints=wishes
    )
    planner.plan(model, sharders)
    seconds, rate = time.perf_counter() - started, NoopPerfModel(topology).rate

    options: dict[str, list] = {}
    for option in EmbeddingEnumerator(topology, BATCH, wishes).enumerate(model, sharders):
        options.setdefault(option.name, []).append(option)
    devices = reservation.reserve(topology, BATCH, model, sharders, wishes).devices
    items = tuple(Item(tuple(map(as_option, own))) for own in options.values())
    solution = solve(Problem(items, tuple(device.storage.hbm for device in devices), PER_HOST))
    ours = [
        copy.deepcopy(own[c.option])
        for own, c in zip(options.values(), solution.choices, strict=True)
    ]
    for option, choice in zip(ours, solution.choices, strict=True):
        for shard, rank in zip(option.shards, sorted(choice.ranks) or range(ranks), strict=True):
            shard.rank = rank
            devices[rank].storage -= shard.storage
    assert all(device.storage.hbm >= 0 and device.storage.ddr >= 0 for device in devices)
    return rate(planner._best_plan), rate(ours), seconds


def our_seconds(path: Path, ranks: int) -> float:
    """Of our whole planner, with its own options and costs."""
    config = load_config([f"planner.tables={path}", "cluster.hardware=v100_32gb"])
    started = time.perf_counter()
    plan_for(config, load_task_spec(config), describe_cluster(config, ranks))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, help="the folder of workload files")
    folder = parser.parse_args().workloads
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    harness.print_host()
    titles = ("its cost / ours", "its time, s", "ours, s", "speed-up")
    harness.print_row("workload", "ranks", *titles, header=True)
    for name, ranks in CASES:
        theirs, ours, slow = compare(folder / f"{name}.json", ranks)
        fast = our_seconds(folder / f"{name}.json", ranks)
        cells = f"{theirs / ours:.2f}", f"{slow:.2f}", f"{fast:.2f}", f"{slow / fast:.0f}x"
        harness.print_row(f"`{name}`", ranks, *cells)


if __name__ == "__main__":
    main()
