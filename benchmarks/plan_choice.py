"""On 2 ranks, the measured step of the chosen plan beside that of each forced sharding."""

from benchmarks import harness
from benchmarks.training import STEPS

KINDS = ("auto", "table_wise", "row_wise", "column_wise", "replicated")


def main() -> None:
    harness.print_host()
    harness.print_row("preset", *(f"{kind}, ms" for kind in KINDS), "auto / best", header=True)
    for preset, steps in STEPS.items():
        overrides = [f"+experiment={preset}", f"train.max_steps={steps * 2 // 3}"]
        contenders = {k: (harness.TRAINER, [*overrides, f"planner.sharding={k}"]) for k in KINDS}
        auto, *forced = map(
            harness.median_step, harness.alternate(contenders, 2, rounds=1).values()
        )
        cells = (f"{seconds * 1e3:.1f}" for seconds in (auto, *forced))
        harness.print_row(f"`{preset}`", *cells, f"{auto / min(forced):.2f}")


if __name__ == "__main__":
    main()
