"""The trainer beside stock TorchRec, on the benchmark presets."""

import argparse

from benchmarks import harness

STEPS = {"bench_kaggle": 60, "bench_small_batch": 200, "bench_terabyte": 20, "bench_multihot": 30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    harness.print_host()
    titles = ("our step, ms", "TorchRec's, ms", "speed-up", "our peak, MiB", "TorchRec's, MiB")
    harness.print_row("preset", *titles, header=True)
    for preset in arguments.presets:
        overrides = [
            f"+experiment={preset}",
            f"train.max_steps={STEPS[preset]}",
            f"train.precision={arguments.precision}",
            "cluster.threads_per_rank=1",  # torchrun gives the peer's ranks one thread each
        ]
        contenders = {
            "ours": (harness.TRAINER, overrides),
            "peer": ("benchmarks.torchrec_peer", overrides),
        }
        ours, peer = harness.alternate(contenders, arguments.ranks, arguments.rounds).values()
        harness.print_row(
            f"`{preset}`",
            harness.step_with_spread(ours),
            harness.step_with_spread(peer),
            f"{harness.median_step(peer) / harness.median_step(ours):.2f}x",
            harness.peak_mib(ours),
            harness.peak_mib(peer),
        )


if __name__ == "__main__":
    main()
