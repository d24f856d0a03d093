"""Tells the run folder, the terminal, TensorBoard and the endpoint how a run is doing."""

import json
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from shardwright.conf.compose import to_yaml
from shardwright.conf.schema import Config
from shardwright.planner.plan import Plan
from shardwright.trainer.monitoring.progress import Display, describe_scores
from shardwright.trainer.monitoring.run_folder import RunFolder
from shardwright.trainer.monitoring.table_usage import describe_usage
from shardwright.trainer.tasks.protocol import Scores
from shardwright.units import format_size

_RANKS_SHOWN = 4


class Silent:
    """The reporter of every rank but 0."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None: ...

    def say(self, text: str) -> None: ...

    def step(self, step: int, loss: float, samples: int, seconds: float) -> None: ...

    def log(self, step: int, loss: float, scores: Scores | None, comm: list[Any]) -> None: ...

    def finish(self, summary: dict[str, Any]) -> None: ...


class Reporter(Silent):
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        plan: Plan,
        rows: int,
        steps: int,
        resumed: int | None,
    ) -> None:
        self._folder, self._plan, self._steps = folder, plan, steps
        self._display, self._open = Display(steps), ExitStack()
        self._open.callback(folder.unlock)
        self._endpoint = self._events = None
        if config.watch.port is not None:
            from shardwright.trainer.monitoring.endpoint import Endpoint

            self._endpoint = Endpoint(config.watch.host, config.watch.port)
            self._open.callback(self._endpoint.close)
            self.say(f"Status at {self._endpoint.url}/status")
        if resumed is None:
            folder.start_over()
        else:
            folder.go_back_to(resumed)
        cluster = replace(config.cluster, world_size=plan.world_size)
        folder.write(
            "config.yaml", to_yaml(replace(config, run_dir=str(folder.path), cluster=cluster))
        )
        folder.write("plan.json", plan.to_json())
        if config.watch.tensorboard:
            from shardwright.trainer.monitoring.tensorboard import Events

            self._events = Events(folder.path / "tensorboard", (resumed or 0) + 1)
        kinds = Counter(table.sharding for table in plan.tables)
        self.say(
            f"Training {config.model.name} on {rows:,} rows, on {plan.world_size} "
            f"rank{'s' * (plan.world_size > 1)}. Tables: "
            + ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        )
        if resumed is not None:
            self.say(f"Resumed from step {resumed:,} of {steps:,}.")

    def __enter__(self) -> Self:
        self._open.enter_context(self._display)
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def say(self, text: str) -> None:
        self._display.say(text)

    def step(self, step: int, loss: float, samples: int, seconds: float) -> None:
        self._display.advance(step, loss, samples, seconds)

    def log(self, step: int, loss: float, scores: Scores | None, comm: list[Any]) -> None:
        record = {"step": step, "loss": loss, "time": time.time()}
        self._folder.log(record | {"eval": scores} if scores else record)
        _, rate, left = self._display.recent(step)
        if self._endpoint:
            pace = {"steps": self._steps, "samples_per_second": rate, "seconds_left": left}
            self._endpoint.status = record | pace | {"ranks": comm}
        if self._events:
            measured = {f"eval/{k}": v for k, v in (scores or {}).items() if isinstance(v, float)}
            self._events.add(
                step, {"train/loss": loss, "train/samples_per_second": rate} | measured
            )
        if scores:
            self.say(f"Evaluation at step {step:,}, {describe_scores(scores)}")

    def finish(self, summary: dict[str, Any]) -> None:
        self._folder.write("summary.json", json.dumps(summary, indent=1) + "\n")
        self._open.close()
        if target := summary.get("target"):
            seconds = target["seconds_to_reach"]
            outcome = "was not reached" if seconds is None else f"was reached in {seconds:,.1f} s"
            self.say(f"The target, {target['metric']} {target['value']}, {outcome}.")
        self.say(f"{summary['steps']:,} steps at {summary['samples_per_second']:,.0f} samples/s.")
        peaks = zip(summary["peak_rss_bytes"], self._plan.ranks, strict=True)
        for measured, rank in sorted(peaks, key=lambda pair: -pair[0])[:_RANKS_SHOWN]:
            self.say(
                f"Peak memory of rank {rank.rank}: {format_size(measured)}, estimated "
                f"{format_size(rank.peak_bytes)} ({rank.peak_bytes / measured - 1:+.1%})"
            )
        for line in describe_usage(summary.get("tables", {})):
            self.say(line)
        self.say(f"Results are in {self._folder.path}")
