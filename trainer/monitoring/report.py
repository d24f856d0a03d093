"""A run as one HTML page: curves, estimated against measured memory, and the shard map."""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TypeVar

from shardwright.documents import read_text, validated
from shardwright.errors import ShardwrightError
from shardwright.planner.io import page
from shardwright.planner.plan import Plan
from shardwright.trainer.monitoring.progress import describe_scores
from shardwright.trainer.monitoring.run_folder import read_metrics

_T = TypeVar("_T")

Points = list[tuple[float, float]]

_MOST_POINTS = 400
# The edges of a chart's plotting area, in SVG units.
_LEFT = 52
_TOP = 10
_RIGHT = 500
_BOTTOM = 190


@dataclass(frozen=True)
class _Summary:
    """What the page shows of summary.json."""

    steps: int
    samples_per_second: float
    peak_rss_bytes: list[int]
    peak_device_bytes: list[int] | None = None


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
    if scored:
        headline += f" Evaluation, {describe_scores(scored[-1]['eval'])}."
    charts = [_chart("Training loss", [(line["step"], line["loss"]) for line in lines])]
    for key, title in (
        ("auc", "Evaluation AUC"),
        ("accuracy", "Evaluation accuracy"),
        ("loss", "Evaluation loss"),
    ):
        points = [
            (line["step"], line["eval"][key])
            for line in scored
            if line["eval"].get(key) is not None
        ]
        charts.append(_chart(title, points))
    sections = [f"<p>{escape(headline)}</p>", f"<div class=charts>{''.join(charts)}</div>"]
    if summary:
        memory = page.memory_section(plan, summary.peak_rss_bytes, summary.peak_device_bytes)
    else:
        memory = page.memory_section(plan)
    sections.append(memory)
    return page.page(f"Shardwright run {run.resolve().name}", *sections, page.shard_section(plan))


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


def _chart(title: str, points: Points) -> str:
    """An SVG line chart of (step, value) points. Neighbours are averaged if there are too many."""
    if not points:
        return ""
    group_size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + group_size] for start in range(0, len(points), group_size))
    points = [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]
    last_step, _ = points[-1]
    values = [value for _, value in points]
    x_ticks = _ticks(0, last_step)
    y_ticks = _ticks(min(values), max(values))

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(
            _BOTTOM - (_BOTTOM - _TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1
        )

    marks = [
        f'<path class=rule d="M{_LEFT} {y(tick)}H{_RIGHT}" />'
        f"<text x={_LEFT - 6} y={y(tick) + 4} text-anchor=end>{tick:.6g}</text>"
        for tick in y_ticks
    ]
    marks += [
        f"<text x={x(tick)} y={_BOTTOM + 18} text-anchor=middle>{tick:,.10g}</text>"
        for tick in x_ticks
    ]
    line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
    marks.append(f'<polyline points="{line}" />')
    if len(points) < 30:
        marks += [f'<circle cx="{x(step)}" cy="{y(value)}" r="3" />' for step, value in points]
    drawing = f'<svg viewBox="0 0 530 215">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{title}, by step</figcaption>{drawing}</figure>"


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span the range."""
    span = (high - low) or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(span / 5))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first = math.floor(low / spacing)
    last = max(first + 1, math.ceil(high / spacing))
    return [index * spacing for index in range(first, last + 1)]
