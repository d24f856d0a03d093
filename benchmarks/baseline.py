"""The presets under this checkout, beside another version of Shardwright."""

import argparse

from benchmarks import harness
from benchmarks.harness import TRAINER, Contender
from benchmarks.training import PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment that has the other version installed")
    parser.add_argument("--presets", nargs="*", default=list(PRESETS), choices=list(PRESETS))
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    harness.print_host()
    titles = "our step, ms", "the other's", "speed-up", "our peak, MiB", "the other's"
    harness.print_row("preset", *titles, header=True)
    for preset in arguments.presets:
        steps, together = PRESETS[preset]
        keys = [f"+experiment={preset}", f"train.max_steps={steps}", f"train.log_every={together}"]
        contenders = {
            "ours": Contender(TRAINER, keys, 2),
            "other": Contender(TRAINER, keys, 2, python=arguments.python),
        }
        ours, other = harness.alternate(contenders, arguments.rounds).values()
        harness.print_row(
            f"`{preset}`",
            harness.step_with_spread(ours),
            harness.step_with_spread(other),
            f"{harness.median_step(other) / harness.median_step(ours):.2f}x",
            harness.peak_mib(ours),
            harness.peak_mib(other),
        )


if __name__ == "__main__":
    main()
