"""How the step of `bench_kaggle` changes with ranks, table size, batch and ids a sample."""

from benchmarks import harness
from benchmarks.harness import TRAINER, Contender
from shardwright.conf.compose import load_config

KEYS = ["+experiment=bench_kaggle", "train.max_steps=60"]


def main() -> None:
    harness.print_host()
    tenth = [max(1, rows // 10) for rows in load_config(KEYS).data.table_rows]
    changes = {
        "as it is": [],
        "tables a tenth the size": [f"data.table_rows={tenth}".replace(" ", "")],
        "batch 8,192": ["train.batch_size=8192"],
        **{
            f"{count} ids a sample and table": [f"data.ids_per_sample={count}"]
            for count in (20, 40)
        },
    }
    contenders = {name: Contender(TRAINER, [*KEYS, *keys], 2) for name, keys in changes.items()}
    contenders["one rank, one thread"] = Contender(TRAINER, KEYS, 1)
    results = harness.alternate(contenders, rounds=3)
    harness.print_row("`bench_kaggle`", "step, ms", "over the first row", header=True)
    for name, runs in results.items():
        ratio = harness.median_step(runs) / harness.median_step(results["as it is"])
        harness.print_row(name, harness.step_with_spread(runs), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
