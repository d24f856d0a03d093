"""On 2 ranks, the measured step of the chosen plan beside that of each forced sharding."""

import argparse

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.training import PRESETS

KINDS = ("auto", "table_wise", "row_wise", "column_wise", "replicated")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=list(PRESETS), choices=list(PRESETS))
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    harness.print_host()
    harness.print_row("preset", *(f"{kind}, ms" for kind in KINDS), "auto / best", header=True)
    for preset in arguments.presets:
        overrides = [f"+experiment={preset}", f"train.max_steps={PRESETS[preset][0] * 2 // 3}"]
        contenders = {
            k: Contender(harness.TRAINER, [*overrides, f"planner.sharding={k}"], 2) for k in KINDS
        }
        auto, *forced = map(
            harness.median_step, harness.alternate(contenders, arguments.rounds).values()
        )
        cells = (f"{seconds * 1e3:.1f}" for seconds in (auto, *forced))
        harness.print_row(f"`{preset}`", *cells, f"{auto / min(forced):.2f}")


if __name__ == "__main__":
    main()
