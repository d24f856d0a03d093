"""A run as one HTML page: curves, scores, predicted beside measured costs, and the shard map."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, TypeVar

from shardwright.documents import read_text, validated
from shardwright.errors import ShardwrightError
from shardwright.planner.io.markup import grid, page
from shardwright.planner.io.memory_section import memory_section
from shardwright.planner.io.shard_section import shard_section
from shardwright.planner.plan import Plan
from shardwright.trainer.monitoring.charts import calibration_chart, step_chart
from shardwright.trainer.monitoring.run_folder import read_metrics
from shardwright.trainer.monitoring.scores import describe_scores, numbers_of, other_keys, title_of
from shardwright.trainer.monitoring.step_times import StepTimes

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Summary:
    """What the page shows of summary.json."""

    steps: int
    samples_per_second: float
    peak_rss_bytes: list[int]
    peak_device_bytes: list[int] | None = None
    eval: dict[str, Any] | None = None
    step_seconds: StepTimes | None = None


def report_page(run: Path) -> str:
    plan = _read(run / "plan.json", Plan.from_json)
    lines = read_metrics(run)
    summary_path = run / "summary.json"
    summary = _read(summary_path, _parse_summary) if summary_path.exists() else None
    step = lines[-1]["step"] if lines else 0
    if summary is None or summary.steps < step or len(summary.peak_rss_bytes) != plan.world_size:
        summary = None  # if there is one, the run has gone on since
        headline = f"At step {step:,}, and not finished."
    else:
        headline = (
            f"{summary.steps:,} steps at {summary.samples_per_second:,.0f} samples/s. "
            f"World size {plan.world_size}."
        )
        if step < summary.steps:
            gap = f"{run / 'metrics.jsonl'} has nothing after step {step:,}"
            print(f"warning: {gap}, so the curves end there", file=sys.stderr)
    scored = [line for line in lines if "eval" in line]
    last = scored[-1]["eval"] if scored else {}
    if scored:
        headline += f" Evaluation, {describe_scores(last).splitlines()[0]}."
    elif summary and summary.eval and summary.eval.get("rows"):  # the curves are of validation
        headline += f" Held out, {describe_scores(summary.eval)}."
    charts = _score_charts(lines, "eval", "Evaluation")
    charts += _score_charts(lines, "validation", "Validation")
    losses = step_chart("Training loss", [(line["step"], line["loss"]) for line in lines])
    sections = [
        f"<p>{escape(headline)}</p>",
        f"<div class=charts>{losses}{''.join(charts)}</div>",
        _label_section(last.get("tasks", {})),
    ]
    if summary and (times := summary.step_seconds):
        table = grid(
            ["part", "measured", "predicted", "error"],
            [list(map(escape, row)) for row in times.rows()],
        )
        sections.append(f"<h2>The mean step of rank {times.rank}</h2>{table}")
    if summary:
        memory = memory_section(plan, summary.peak_rss_bytes, summary.peak_device_bytes)
    else:
        memory = memory_section(plan)
    sections.append(memory)
    return page(f"Shardwright run {run.resolve().name}", *sections, shard_section(plan))


def _read(path: Path, parse: Callable[[str], _T]) -> _T:
    advice = "The run's `train` command writes it anew."
    try:
        text = read_text(str(path), "run_dir")
    except ShardwrightError as error:
        raise ShardwrightError(f"{error}. {advice}") from None
    try:
        return parse(text)
    except ValueError as error:
        raise ShardwrightError(f"run_dir: {path} is damaged: {error}. {advice}") from None


def _parse_summary(text: str) -> _Summary:
    return validated(_Summary, json.loads(text), "it is malformed")


def _score_charts(lines: list[dict[str, Any]], split: str, title: str) -> list[str]:
    """Curves over those lines of metrics.jsonl that have scores of the `split`."""
    scored = [(line["step"], line[split]) for line in lines if split in line]
    others = other_keys(scored[-1][1]) if scored else []
    charts = []
    for key in ("auc", "group_auc", "rmse", *others, "loss"):
        points = [(step, scores[key]) for step, scores in scored if scores.get(key) is not None]
        charts.append(step_chart(f"{title} {title_of(key)}", points))
    return charts


def _label_section(tasks: dict[str, dict[str, Any]]) -> str:
    """The last evaluation of each label: a table of its scores, and its calibration plot."""
    if not tasks:
        return ""
    numbers = {name: numbers_of(scores) for name, scores in tasks.items()}
    keys = list(dict.fromkeys(key for scores in numbers.values() for key in scores))
    header = "".join(f"<th>{escape(title)}" for title in ("label", *map(title_of, keys)))
    rows = [f"<tr>{header}"]
    for name, scores in numbers.items():
        cells = "".join(f"<td>{scores[key]:.4f}" if key in scores else "<td>" for key in keys)
        rows.append(f"<tr><td>{escape(name)}{cells}")
    plots = "".join(
        calibration_chart(name, scores.get("calibration_curve", []))
        for name, scores in tasks.items()
    )
    return f"<h2>Scores</h2><table>{''.join(rows)}</table><div class=charts>{plots}</div>"
