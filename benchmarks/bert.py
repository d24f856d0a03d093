"""BERT on the trainer, beside a plain transformers and DDP loop."""

import argparse

from benchmarks import harness
from benchmarks.harness import Contender
from shardwright.conf.compose import load_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    overrides = ["model=bert", "data=text", f"data.path={arguments.corpus}", "train.max_steps=30"]
    overrides += [
        "data.eval_fraction=0",
        "checkpoint.keep=0",
        "cluster.threads_per_rank=1",
        *arguments.overrides,
    ]
    config = load_config(overrides)
    tokens = config.train.batch_size * config.data.sequence_length
    contenders = {
        "Shardwright": Contender(harness.TRAINER, overrides, 2),
        "transformers and DDP": Contender("benchmarks.bert_peer", overrides, 2),
    }
    harness.print_host()
    harness.print_row("", "step, ms", "tokens/s", "peak, MiB", header=True)
    for name, runs in harness.alternate(contenders, rounds=1).items():
        rate = f"{tokens / harness.median_step(runs):,.0f}"
        harness.print_row(name, harness.step_with_spread(runs), rate, harness.peak_mib(runs))


if __name__ == "__main__":
    main()
