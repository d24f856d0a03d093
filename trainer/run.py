"""A whole training run."""

import gc
import time
from typing import Any

from shardwright.conf.schema import Config
from shardwright.planner.errors import ShardwrightError
from shardwright.sharding.ranks import Ranks
from shardwright.trainer.build import build_trainer, total_steps
from shardwright.trainer.process import keep_freed_memory, peak_rss_bytes
from shardwright.trainer.reporter import Reporter, Silent


def run(config: Config, ranks: Ranks) -> None:
    """Train, evaluate, and fill the run folder. Collective."""
    if config.planner.batch_per_rank:
        raise ShardwrightError("planner.batch_per_rank is for the dry run: set train.batch_size")
    trainer, plan = build_trainer(config, ranks)
    keep_freed_memory()
    gc.freeze()  # a full collection would walk all of torch, while the other ranks wait
    steps, target = total_steps(config, trainer.order), config.train.target
    if target is not None and not trainer.eval_rows:
        raise ShardwrightError("train.target needs rows to evaluate on: see data.eval_fraction")
    eval_every = config.train.eval_every or (steps if target is None else max(1, steps // 20))
    metric = trainer.task.target_metric
    samples, seconds, scores, reached = 0, 0.0, None, False
    reporter = Reporter(config, plan, trainer.order.rows, steps) if ranks.rank == 0 else Silent()
    with reporter:
        began = time.perf_counter()
        for step in range(1, steps + 1):
            started = time.perf_counter()
            loss, count = trainer.step(step)
            took = time.perf_counter() - started
            samples, seconds = samples + count, seconds + took
            due = trainer.eval_rows and (step % eval_every == 0 or step == steps)
            scores = trainer.evaluate() if due else None
            reporter.step(step, loss, count, took, scores)
            if target is not None and scores and (reached := float(scores[metric] or 0) >= target):
                break
        summary: dict[str, Any] = {
            "steps": step,
            "samples_per_second": samples / seconds,
            "peak_rss_bytes": ranks.gather_json(peak_rss_bytes()),
            "estimated_peak_bytes": [rank.peak_bytes for rank in plan.ranks],
            "eval": scores or {"rows": 0, "loss": None, "auc": None},
        }
        if target is not None:
            elapsed = time.perf_counter() - began if reached else None
            summary["target"] = {"metric": metric, "value": target, "seconds_to_reach": elapsed}
        reporter.finish(summary)
