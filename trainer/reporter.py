"""Tells the run folder and the terminal how a run is doing. On ranks but 0 it does nothing."""

import json
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from shardwright.conf.compose import to_yaml
from shardwright.conf.schema import Config
from shardwright.planner.plan import Plan
from shardwright.planner.sizes import format_size
from shardwright.trainer.progress import Display
from shardwright.trainer.run_folder import RunFolder
from shardwright.trainer.task import Scores

_RANKS_SHOWN = 4


class Silent:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None: ...

    def step(
        self, step: int, loss: float, samples: int, seconds: float, scores: Scores | None
    ) -> None: ...

    def finish(self, summary: dict[str, Any]) -> None: ...


class Reporter(Silent):
    def __init__(self, config: Config, plan: Plan, rows: int, steps: int) -> None:
        self._log_every, self._plan, self._steps = config.train.log_every, plan, steps
        self._folder = RunFolder(config.run_dir)
        cluster = replace(config.cluster, world_size=plan.world_size)
        resolved = replace(config, run_dir=str(self._folder.path), cluster=cluster)
        self._folder.write("config.yaml", to_yaml(resolved))
        self._folder.write("plan.json", plan.to_json())
        self._display, self._open = Display(steps), ExitStack()
        kinds = Counter(table.sharding for table in plan.tables)
        self._display.say(
            f"Training {config.model.name} on {rows:,} rows, on {plan.world_size} "
            f"rank{'s' * (plan.world_size > 1)}. Tables: "
            + ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        )

    def __enter__(self) -> Self:
        self._open.enter_context(self._display)
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def step(
        self, step: int, loss: float, samples: int, seconds: float, scores: Scores | None
    ) -> None:
        if scores or step % self._log_every == 0 or step == self._steps:
            record = {"step": step, "loss": loss, "time": time.time()}
            self._folder.log(record | {"eval": scores} if scores else record)
        self._display.advance(step, loss, samples, seconds)
        if scores:
            self._display.scores(step, scores)

    def finish(self, summary: dict[str, Any]) -> None:
        self._open.close()
        self._folder.write("summary.json", json.dumps(summary, indent=1) + "\n")
        if target := summary.get("target"):
            seconds = target["seconds_to_reach"]
            outcome = "was not reached" if seconds is None else f"was reached in {seconds:,.1f} s"
            self._display.say(f"The target, {target['metric']} {target['value']}, {outcome}.")
        self._display.say(
            f"{summary['steps']:,} steps at {summary['samples_per_second']:,.0f} samples/s."
        )
        peaks = zip(summary["peak_rss_bytes"], self._plan.ranks, strict=True)
        for measured, rank in sorted(peaks, key=lambda pair: -pair[0])[:_RANKS_SHOWN]:
            self._display.say(
                f"Peak memory of rank {rank.rank}: {format_size(measured)}, estimated "
                f"{format_size(rank.peak_bytes)} ({rank.peak_bytes / measured - 1:+.1%})"
            )
        self._display.say(f"Results are in {self._folder.path}")
