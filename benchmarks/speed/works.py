"""What is timed: the trainer's presets, and two shapes of tables alone."""

from pathlib import Path

from benchmarks.harness import TRAINER, Contender

RANKS = 2

# Steps, and how many are timed together: small batches are built several steps at a time.
PRESETS = {
    "bench_kaggle": (120, 1),
    "bench_small_batch": (960, 16),
    "bench_terabyte": (36, 1),
    "bench_multihot": (60, 1),
}
TABLES_ALONE = {"long_bags": (90, 1), "many_tables": (160, 2)}
WORKS = PRESETS | TABLES_ALONE


def overrides(work: str, precision: str = "fp32") -> list[str]:
    steps, together = WORKS[work]
    keys = [f"train.max_steps={steps}", f"train.log_every={together}"]
    if work in TABLES_ALONE:
        return [f"shape={work}", *keys]
    return [f"+experiment={work}", f"train.precision={precision}", *keys]


def ours(work: str, precision: str = "fp32", site: Path | None = None) -> Contender:
    """With `site`, it is the version that is installed there."""
    if work in TABLES_ALONE:
        keys = [*overrides(work), "engine=shard"]
        return Contender("benchmarks.speed.tables_job", keys, RANKS, site=site)
    return Contender(TRAINER, overrides(work, precision), RANKS, site=site)


def torchrec(work: str, precision: str = "fp32") -> Contender:
    if work in TABLES_ALONE:
        return Contender(
            "benchmarks.speed.tables_job", [*overrides(work), "engine=torchrec"], RANKS
        )
    return Contender("benchmarks.torchrec_peer", overrides(work, precision), RANKS)
