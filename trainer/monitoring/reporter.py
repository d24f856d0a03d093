"""Tells the run folder, the terminal, TensorBoard and the endpoint how a run is doing."""

import json
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from shardwright.conf.model_schema import model_title
from shardwright.conf.schema import Config
from shardwright.conf.stored import to_yaml
from shardwright.errors import counted
from shardwright.planner.plan import Plan
from shardwright.trainer.monitoring.peak_memory import describe_peaks
from shardwright.trainer.monitoring.progress import Display
from shardwright.trainer.monitoring.pulse import Pulse
from shardwright.trainer.monitoring.run_folder import RunFolder
from shardwright.trainer.monitoring.scores import by_label, describe_scores, numbers_of
from shardwright.trainer.monitoring.step_times import StepTimes
from shardwright.trainer.monitoring.table_usage import describe_usage
from shardwright.trainer.tasks.protocol import Scores


class NullReporter:
    """The reporter of every rank but 0."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None: ...

    def say(self, text: str) -> None: ...

    def step(self, step: int, loss: float, samples: int, seconds: float) -> None: ...

    def log(
        self, step: int, loss: float, scores: Scores | None, split: str, ranks: list[Any]
    ) -> None: ...

    def finish(self, summary: dict[str, Any]) -> None: ...


class Reporter(NullReporter):
    """The reporter of rank 0. It unlocks `folder` and closes the endpoint when it is left."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        plan: Plan,
        pulse: Pulse,
        samples: str,
        steps: int,
        resumed_step: int | None,
    ) -> None:
        self._folder = folder
        self._steps = steps
        self._saves = config.checkpoint.keep > 0
        self._display = Display(steps)
        self._cleanup = ExitStack()
        self._cleanup.callback(folder.unlock)
        self._endpoint = None
        self._events = None
        if config.watch.port is not None:
            from shardwright.trainer.monitoring.endpoint import Endpoint

            self._endpoint = Endpoint(config.watch.host, config.watch.port, pulse)
            self._cleanup.callback(self._endpoint.close)
            self.say(f"Status at {self._endpoint.url}/status")
        if resumed_step is None:
            folder.start_over()
        else:
            folder.go_back_to(resumed_step)
        cluster = replace(config.cluster, world_size=plan.world_size)
        folder.write(
            "config.yaml", to_yaml(replace(config, run_dir=str(folder.path), cluster=cluster))
        )
        folder.write("plan.json", plan.to_json())
        if config.watch.tensorboard:
            from shardwright.trainer.monitoring.tensorboard import Events

            self._events = Events(folder.path / "tensorboard", (resumed_step or 0) + 1)
            self._cleanup.callback(self._events.close)
        shardings = Counter(table.sharding for table in plan.tables)
        tables = ", ".join(f"{count} {sharding}" for sharding, count in shardings.items())
        self.say(
            f"Training {model_title(config.model)} on {samples}, "
            f"on {counted(plan.world_size, 'rank')}. Tables: {tables}"
        )
        if resumed_step is not None:
            self.say(f"Resumed from step {resumed_step:,} of {steps:,}.")

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self._display)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def say(self, text: str) -> None:
        self._display.say(text)

    def step(self, step: int, loss: float, samples: int, seconds: float) -> None:
        self._display.advance(step, loss, samples, seconds)

    def log(
        self, step: int, loss: float, scores: Scores | None, split: str, ranks: list[Any]
    ) -> None:
        """Record a step, with the `scores` of a `split`. `ranks` has each rank's status."""
        record = {"step": step, "loss": loss, "time": time.time()}
        if scores:
            self._folder.log(record | {split: scores})
        else:
            self._folder.log(record)
        _, rate, seconds_left = self._display.recent(step)
        if self._endpoint:
            pace = {"steps": self._steps, "samples_per_second": rate, "seconds_left": seconds_left}
            self._endpoint.status = record | pace | {"ranks": ranks}
        if self._events:
            scalars = {"train/loss": loss, "train/samples_per_second": rate}
            for key, value in numbers_of(scores or {}).items():
                scalars[f"{split}/{key}"] = value
            for label, numbers in by_label(scores or {}).items():
                scalars |= {f"{split}/{label}/{key}": value for key, value in numbers.items()}
            self._events.add(step, scalars)
        if scores:
            title = "Evaluation" if split == "eval" else "Validation"
            self.say(f"{title} at step {step:,}, {describe_scores(scores)}")

    def finish(self, summary: dict[str, Any]) -> None:
        self._folder.write("summary.json", json.dumps(summary, indent=1) + "\n")
        self._cleanup.close()
        if target := summary.get("target"):
            seconds = target["seconds_to_reach"]
            outcome = "was not reached" if seconds is None else f"was reached in {seconds:,.1f} s"
            self.say(f"The target, {target['metric']} {target['value']}, {outcome}.")
        if summary.get("stopped_early"):
            best = self._folder.path if "validation" in summary else self._folder.path / "best"
            advice = f" run_dir={best} takes its checkpoint." if self._saves else ""
            step = summary["best_step"]
            self.say(f"Stopped early: no evaluation has beaten that of step {step:,}.{advice}")
        rate = summary["samples_per_second"]
        self.say(f"{counted(summary['steps'], 'step')} in all, at {rate:,.0f} samples/s.")
        if loader_rate := summary["loader_rows_per_second"]:
            self.say(f"The loader builds {loader_rate:,.0f} rows/s.")
        if times := summary.get("step_seconds"):
            self.say("\n".join(StepTimes(**times).describe()))
        for line in describe_peaks(summary) + describe_usage(summary.get("tables", {})):
            self.say(line)
        self.say(f"Results are in {self._folder.path}")
