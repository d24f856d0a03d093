"""Our search against an exact solver (HiGHS), on seeded small cases."""

import random
from dataclasses import replace

import highspy

from shardwright.planner.cost import memory
from shardwright.planner.cost.step_time import CostModel
from shardwright.planner.layouts import Layouts
from shardwright.planner.search.problem import Problem
from shardwright.planner.search.solve import solve
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.hardware import preset
from shardwright.planner.specs.job import KINDS, Job, TableSpec, Update

CASES = 200


def small_case(seed: int) -> Problem:
    """Up to 8 tables on up to 4 unequal ranks, with memory from too little to ample."""
    rng = random.Random(seed)
    ranks = rng.randint(2, 4)
    tables = tuple(
        TableSpec(
            f"t{index}",
            int(10 ** rng.uniform(2, 7)),
            rng.choice([4, 10, 16, 64, 128]),
            pooling=rng.choice([1, 1, 3, 20]),
            update=Update(rng.choice(["sgd", "rowwise_adagrad", "adam"])),
            kinds=rng.choice([KINDS] * 4 + [("table_wise",), ("table_wise", "column_wise")]),
            ranks=rng.choice([None] * 7 + [tuple(sorted(rng.sample(range(ranks), 2)))]),
        )
        for index in range(rng.randint(2, 8))
    )
    job = Job(tables, rng.choice([256, 4096]))
    cluster = Cluster((0,) * ranks, rng.choice([2, ranks]), preset("cpu"))
    problem = Layouts(job, cluster, CostModel(job, cluster)).problem()
    mean = sum(table.rows * sum(memory.row_bytes(table, table.dim)) for table in tables) / ranks
    slack = rng.choice([1.05, 1.15, 1.3, 2, 5])
    room = tuple(mean * slack * rng.uniform(0.85, 1.15) + 4e6 for _ in range(ranks))
    return replace(problem, room=room, base_seconds=0)


def optimum(problem: Problem) -> float | None:
    """The least time of the slowest rank, over the problem's options."""
    model, ranks = highspy.Highs(), range(len(problem.room))
    model.silent()
    slowest = model.addVariable()
    load, used = [0 * slowest for _ in ranks], [0 * slowest for _ in ranks]
    for item in problem.items:
        chosen = [model.addBinary() for _ in item.options]
        model.addConstr(model.qsum(chosen) == 1)
        for option, taken in zip(item.options, chosen, strict=True):
            holds = {rank: model.addBinary() for rank in item.ranks or ranks}
            model.addConstr(model.qsum(holds.values()) == option.count * taken)
            for rank in ranks:
                here = holds.get(rank, 0 * taken)
                load[rank] += 1e3 * (option.common_seconds * taken + option.seconds * here)
                used[rank] += 1e-6 * (option.common_size * taken + option.size * here)
            for rank, here in holds.items():
                model.addConstr(here <= taken)
                for other in holds if option.one_host else ():
                    if other // problem.ranks_per_host > rank // problem.ranks_per_host:
                        model.addConstr(here + holds[other] <= 1)
    for rank in ranks:
        model.addConstr(load[rank] <= slowest)
        model.addConstr(used[rank] <= 1e-6 * problem.room[rank])
    model.minimize(slowest)
    status = model.getModelStatus()
    assert status in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kInfeasible)
    return model.val(slowest) / 1e3 if status == highspy.HighsModelStatus.kOptimal else None


def main() -> None:
    gaps, missed, beyond = [], 0, 0
    for seed in range(CASES):
        problem = small_case(seed)
        exact, ours = optimum(problem), solve(problem)
        if exact is not None and ours is not None:
            gaps.append(ours.seconds / exact - 1)
        missed += exact is not None and ours is None
        beyond += exact is None and ours is not None
    print(f"{CASES} cases. HiGHS solves {len(gaps) + missed}, of which we miss {missed}.")
    print(f"Our worst gap is {max(gaps):.2%}. With uneven stripes we solve {beyond} more.")


if __name__ == "__main__":
    main()
