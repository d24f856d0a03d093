"""The cost a sample of 8 accumulation steps, against the same micro-batch without accumulation."""

from benchmarks import harness
from benchmarks.harness import Contender

PASSES = 8
MICRO_BATCHES = {"bench_kaggle": 2048, "bench_small_batch": 128, "bench_multihot": 2048}


def main() -> None:
    harness.print_host()
    harness.print_row("preset", "step, ms", f"step of {PASSES}, ms", "cost a sample", header=True)
    for preset, micro_batch in MICRO_BATCHES.items():
        plain = [f"+experiment={preset}", "train.max_steps=60"]
        accumulating = [
            f"+experiment={preset}",
            "train.max_steps=16",
            f"train.batch_size={PASSES * micro_batch}",
            f"train.accumulation_steps={PASSES}",
        ]
        contenders = {
            "one": Contender(harness.TRAINER, plain, 2),
            "many": Contender(harness.TRAINER, accumulating, 2),
        }
        one, many = harness.alternate(contenders, rounds=1).values()
        ratio = harness.median_step(many) / PASSES / harness.median_step(one)
        spreads = map(harness.step_with_spread, (one, many))
        harness.print_row(f"`{preset}`", *spreads, f"{ratio:.2f}x")


if __name__ == "__main__":
    main()
