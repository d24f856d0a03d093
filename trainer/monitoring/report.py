"""A run as one HTML page: curves, estimated against measured memory, and the shard map."""

import json
import math
from html import escape
from pathlib import Path

from shardwright.documents import read_text
from shardwright.planner.io import page
from shardwright.planner.plan import Plan
from shardwright.trainer.monitoring.progress import describe_scores
from shardwright.trainer.monitoring.run_folder import read_metrics

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 10, 500, 190


def report_page(run: Path) -> str:
    plan, lines = Plan.from_json(read_text(str(run / "plan.json"), "run_dir")), read_metrics(run)
    finished = run / "summary.json"
    summary = json.loads(finished.read_text()) if finished.exists() else None
    step = lines[-1]["step"] if lines else 0
    if summary is None or summary["steps"] != step:
        summary, headline = None, f"At step {step:,}, and not finished."
    else:
        rate = summary["samples_per_second"]
        headline = f"{step:,} steps at {rate:,.0f} samples/s. World size {plan.world_size}."
    scored = [line for line in lines if "eval" in line]
    if scored:
        headline += f" Evaluation, {describe_scores(scored[-1]['eval'])}."
    charts = [_chart("Training loss", [(line["step"], line["loss"]) for line in lines])]
    for key, title in (
        ("auc", "Evaluation AUC"),
        ("accuracy", "Evaluation accuracy"),
        ("loss", "Evaluation loss"),
    ):
        points = [(s["step"], s["eval"][key]) for s in scored if s["eval"].get(key) is not None]
        charts.append(_chart(title, points))
    sections = [f"<p>{escape(headline)}</p>", f"<div class=charts>{''.join(charts)}</div>"]
    sections.append(page.memory_section(plan, summary["peak_rss_bytes"] if summary else None))
    return page.page(f"Shardwright run {run.resolve().name}", *sections, page.shard_section(plan))


def _chart(title: str, points: Points) -> str:
    if not points:
        return ""
    run = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[at : at + run] for at in range(0, len(points), run))
    points = [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]
    across, up = (
        _ticks(0, points[-1][0]),
        _ticks(min(y for _, y in points), max(y for _, y in points)),
    )

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / across[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    marks = [
        f'<path class=rule d="M{_LEFT} {y(v)}H{_RIGHT}" />'
        f"<text x={_LEFT - 6} y={y(v) + 4} text-anchor=end>{v:.6g}</text>"
        for v in up
    ]
    marks += [
        f"<text x={x(v)} y={_BOTTOM + 18} text-anchor=middle>{v:,.10g}</text>" for v in across
    ]
    marks.append(f'<polyline points="{" ".join(f"{x(a)},{y(b)}" for a, b in points)}" />')
    marks += [f'<circle cx="{x(a)}" cy="{y(b)}" r="3" />' for a, b in points if len(points) < 30]
    drawing = f'<svg viewBox="0 0 530 215">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{title}, by step</figcaption>{drawing}</figure>"


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span the range."""
    span = (high - low) or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
