"""The cost a sample of 8 passes a step, against the same micro-batch without accumulation."""

from dataclasses import replace

from benchmarks import harness
from benchmarks.speed import works

PASSES = 8
MICRO_BATCH = 2048


def compare(rounds: int) -> None:
    one = works.ours("bench_multihot")
    keys = [f"train.batch_size={PASSES * MICRO_BATCH}", f"train.accumulation_steps={PASSES}"]
    many = replace(one, overrides=[*one.overrides, *keys, "train.max_steps=24"])
    one = replace(one, overrides=[*one.overrides, "train.max_steps=40"])
    results = harness.alternate({"1": one, str(PASSES): many}, rounds, lines=3)
    alone = harness.steps_of(results["1"])
    titles = "step, ms", "cost a sample", "peak a rank, MiB"
    harness.print_row("passes of `bench_multihot`", *titles, header=True)
    for passes, runs in results.items():
        cost = harness.ratio([seconds / int(passes) for seconds in harness.steps_of(runs)], alone)
        harness.print_row(passes, harness.step_with_spread(runs), cost, harness.peak_mib(runs))
