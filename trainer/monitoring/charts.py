"""Line charts in SVG."""

import math
from collections.abc import Sequence
from html import escape

Points = Sequence[tuple[float, float]]

_MOST_POINTS = 400
# The edges of a chart's plotting area, in SVG units.
_LEFT = 52
_TOP = 10
_RIGHT = 500
_BOTTOM = 190


def step_chart(title: str, points: Points) -> str:
    """Of (step, value) points. Neighbours are averaged if there are too many."""
    if not points:
        return ""
    group_size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + group_size] for start in range(0, len(points), group_size))
    points = [(group[-1][0], sum(value for _, value in group) / len(group)) for group in groups]
    last_step, _ = points[-1]
    values = [value for _, value in points]
    y_ticks = _ticks(min(values), max(values))
    return _figure(f"{title}, by step", points, _ticks(0, last_step), y_ticks)


def calibration_chart(label: str, points: Points) -> str:
    """Of (mean prediction, rate of positives) points, which ideally lie on the diagonal."""
    if not points:
        return ""
    ticks = _ticks(0, max(map(max, points)))
    diagonal = f'<path class=ideal d="M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}" />'
    caption = f"Calibration of {label}: the rate of positives, by mean prediction"
    return _figure(caption, points, ticks, ticks, diagonal)


def _figure(
    caption: str, points: Points, x_ticks: list[float], y_ticks: list[float], behind: str = ""
) -> str:
    """The x axis starts at 0."""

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
    line = " ".join(f"{x(across)},{y(up)}" for across, up in points)
    marks.append(f'{behind}<polyline points="{line}" />')
    if len(points) < 30:
        marks += [f'<circle cx="{x(across)}" cy="{y(up)}" r="3" />' for across, up in points]
    drawing = f'<svg viewBox="0 0 530 215">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{drawing}</figure>"


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span the range."""
    span = (high - low) or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(span / 5))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first = math.floor(low / spacing)
    last = max(first + 1, math.ceil(high / spacing))
    return [index * spacing for index in range(first, last + 1)]
