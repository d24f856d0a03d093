"""Each rank's estimated peak beside its measured peak RSS."""

import argparse
import os

from benchmarks import harness
from benchmarks.harness import Contender

KAGGLE = "+experiment=bench_kaggle data.max_table_rows=2000000"
TERABYTE = "+experiment=bench_terabyte data.max_table_rows=100000"
MULTIHOT = "+experiment=bench_multihot data.max_table_rows=100000"
BERT = "model=bert data=text data.path=CORPUS data.eval_fraction=0.002"
BF16 = "train.precision=bf16 train.dense_precision=bf16 train.table_precision=bf16"
FSDP = "train.fsdp=true"
THIN = "model.top=[128]"
APART = "cluster.ranks_per_host=1"  # such a case runs without shared memory, as between hosts

CASES = {
    "large": [
        (1, "seed=0"),
        (2, KAGGLE),
        (2, f"{KAGGLE} train.batch_size=65536"),
        (2, f"{TERABYTE} optim.tables.name=adam planner.sharding=row_wise train.batch_size=8192"),
        (2, MULTIHOT),
        (2, f"{MULTIHOT} train.accumulation_steps=4 train.batch_size=8192"),
        (1, f"{KAGGLE} {BF16} train.batch_size=16384"),
        (2, BERT),
        (1, f"{BERT} train.batch_size=256 model.dropout=0.1"),
        (1, f"{BERT} model.size=base train.batch_size=4"),
        (1, f"{KAGGLE} train.batch_size=100000 model.top=[256,256]"),
        (2, f"{BERT} planner.sharding=row_wise train.batch_size=256 data.sequence_length=128"),
        (4, f"{TERABYTE} optim.tables.name=lamb planner.sharding=column_wise"),
        (2, f"{TERABYTE} {BF16} planner.sharding=table_wise train.exchange_precision=bf16"),
        (2, f"{TERABYTE} train.precision=fp16 train.clip_norm=1 optim.dense.name=lamb"),
        (4, f"{MULTIHOT} planner.sharding=row_wise"),
        (4, f"{KAGGLE} train.batch_size=80000 model.top=[1024,128]"),
        (2, f"{BERT} planner.sharding=table_wise train.batch_size=192 data.sequence_length=96"),
        (2, f"{BERT} model.size=base train.batch_size=8 train.accumulation_steps=2"),
        (2, f"{TERABYTE} planner.sharding=replicated model.top=[256]"),
        (1, f"{MULTIHOT} train.batch_size=8192 {THIN}"),
        (2, f"{MULTIHOT} planner.sharding=table_wise train.batch_size=16384 model.dim=32 {THIN}"),
        (4, f"{KAGGLE} planner.sharding=row_wise train.batch_size=16384 model.dim=64 {THIN}"),
        (2, f"{KAGGLE} train.batch_size=50000 model.bottom=[128] model.dim=32"),
        (2, APART),
        (2, f"{MULTIHOT} {APART} train.batch_size=8192 model.dim=32 {THIN}"),
    ],
    "mixed": [
        (2, f"{KAGGLE} optim.tables.name=adam planner.sharding=grid model.dim=24"),
        (1, f"{KAGGLE} optim.tables.name=adagrad train.precision=fp16"),
        (4, f"{KAGGLE} optim.tables.name=sgd planner.sharding=row_wise {BF16}"),
        (2, f"{MULTIHOT} optim.tables.name=lamb planner.sharding=column_wise model.dim=64"),
        (2, f"{KAGGLE} planner.sharding=replicated model.dim=32 model.top=[256]"),
        (2, f"{KAGGLE} train.batch_size=40000 model.bottom=[128] model.dim=48"),
        (2, f"{BERT} planner.sharding=column_wise train.batch_size=160 data.sequence_length=80"),
        (1, f"{BERT} data.sequence_length=32 data.vocabulary_size=4000"),
        (2, f"{MULTIHOT} {APART} train.batch_size=6000 model.dim=64 {THIN}"),
        (2, f"{MULTIHOT} kernel=portable train.batch_size=4096 model.dim=32 {THIN}"),
    ],
    "fsdp": [
        (2, FSDP),
        (4, f"{FSDP} model.top=[2048,2048,2048] train.batch_size=1024"),
        (2, f"{FSDP} model=dcnv2 model.dim=256 model.cross_layers=6 train.batch_size=4096"),
        (2, f"{FSDP} {BERT} train.batch_size=160 data.sequence_length=80"),
        (4, f"{FSDP} {BERT} model.size=base train.batch_size=8 train.accumulation_steps=2"),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--cases", choices=list(CASES), default="mixed")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of some cases, from 0")
    arguments = parser.parse_args()
    harness.print_row(
        "overrides", "ranks", "largest peak, MiB", "estimate's error by rank", header=True
    )
    for number, (ranks, overrides) in enumerate(CASES[arguments.cases]):
        if arguments.only and number not in arguments.only:
            continue
        words = overrides.replace("CORPUS", arguments.corpus).split()
        # The heap settles over tens of steps, unless its blocks are large enough to be mapped.
        steps = f"train.max_steps={6 if 'batch_size' in overrides else 30}"
        os.environ["SHARDWRIGHT_SHARED_MEMORY"] = "0" if APART in words else "1"
        summary = harness.run(
            Contender(
                harness.TRAINER, [*words, "checkpoint.keep=0", steps], ranks, max(1, 2 // ranks)
            )
        ).summary
        peaks = zip(summary["estimated_peak_bytes"], summary["peak_rss_bytes"], strict=True)
        errors = " ".join(f"{estimate / measured - 1:+.1%}" for estimate, measured in peaks)
        harness.print_row(
            f"`{overrides}`", ranks, f"{max(summary['peak_rss_bytes']) / 2**20:,.0f}", errors
        )


if __name__ == "__main__":
    main()
