"""A whole training run."""

import gc
import time

from shardwright.conf.schema import Config
from shardwright.sharding.ranks import Ranks
from shardwright.trainer.build import build_trainer, total_steps
from shardwright.trainer.process import keep_freed_memory, peak_rss_bytes
from shardwright.trainer.reporter import Reporter, Silent


def run(config: Config, ranks: Ranks) -> None:
    """Train, evaluate, and fill the run folder. Collective."""
    trainer, plan = build_trainer(config, ranks)
    keep_freed_memory()
    gc.freeze()  # a full collection would walk all of torch, while the other ranks wait
    steps = total_steps(config, trainer.order)
    eval_every = config.train.eval_every or steps
    samples, seconds, scores = 0, 0.0, None
    with (
        Reporter(config, plan, trainer.order.rows, steps) if ranks.rank == 0 else Silent() as report
    ):
        for step in range(1, steps + 1):
            started = time.perf_counter()
            loss, count = trainer.step(step)
            took = time.perf_counter() - started
            samples, seconds = samples + count, seconds + took
            due = trainer.eval_rows and (step % eval_every == 0 or step == steps)
            scores = trainer.evaluate() if due else None
            report.step(step, loss, count, took, scores)
        report.finish(
            {
                "steps": steps,
                "samples_per_second": samples / seconds,
                "peak_rss_bytes": ranks.gather_json(peak_rss_bytes()),
                "eval": scores or {"rows": 0, "loss": None, "auc": None},
            }
        )
