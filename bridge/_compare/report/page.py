"""A report as one self-contained HTML page, with its charts drawn as SVG."""

import importlib.resources
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from bridge._compare.report.findings import Findings

LEFT, RIGHT, TOP, BOTTOM = 64, 880, 12, 212
SMALLEST = 1e-10  # Where an error of exactly 0 is drawn.
BLOCKS = ("embedding", "norm", "attention", "feed-forward", "head", "wiring")


class Series(NamedTuple):
    label: str
    style: str
    values: Sequence[float | None]
    """None leaves a point out."""


def render(report: Findings) -> str:
    blocks = [row for row in report.rows if row.level in BLOCKS]
    charts = []
    if blocks:
        floors = [
            row.flax_floor and row.torch_floor and min(row.flax_floor, row.torch_floor)
            for row in blocks
        ]
        series = [
            Series("tolerance", "limit", [row.tolerance for row in blocks]),
            Series("noise floor", "floor", floors),
            Series("block agrees", "agrees", [row.error if row.ok else None for row in blocks]),
            Series("block differs", "differs", [None if row.ok else row.error for row in blocks]),
        ]
        names = [row.name for row in blocks]
        charts.append(_chart("Error by layer", "block, in the order of execution", series, names))
    if errors := report.error_by_position:
        whole = next(row for row in report.rows if row.level in ("logits", "output"))
        series = [
            Series("tolerance over all positions", "limit", [whole.tolerance] * len(errors)),
            Series(whole.name, "flax", errors),
        ]
        charts.append(
            _chart("Error by position", "position", series, list(map(str, range(len(errors)))))
        )
    if curves := report.loss_curves:
        series = [
            Series("Flax", "flax", curves["flax"]),
            Series("PyTorch", "pytorch", curves["pytorch"]),
        ]
        steps = [str(step + 1) for step in range(len(curves["flax"]))]
        charts.append(_chart("Training loss", "step", series, steps, logarithmic=False))
    source = (importlib.resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    ).from_string(source)
    return template.render(
        report=report, charts=charts, left=LEFT, right=RIGHT, top=TOP, bottom=BOTTOM
    )


def _chart(
    title: str, across: str, series: list[Series], names: list[str], logarithmic: bool = True
) -> dict[str, Any]:
    def height(value: float) -> float:
        return math.log10(max(value, SMALLEST)) if logarithmic else value

    heights = [
        height(v) for s in series for v in s.values if v is not None and math.isfinite(v)
    ] or [0]
    levels: np.ndarray
    if logarithmic:
        stride = 1 + (math.ceil(max(heights)) - math.floor(min(heights))) // 8
        levels = np.arange(math.floor(min(heights)), math.floor(max(heights)) + 1 + stride, stride)
    else:
        levels = np.linspace(min(heights) - 0.005, max(heights) + 0.005, 5)

    def x(index: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (index + 0.5) / len(names), 1)

    def y(level: float) -> float:
        share = (level - levels[0]) / (levels[-1] - levels[0]) if math.isfinite(level) else 1
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    def label(level: float) -> str:
        if not logarithmic:
            return f"{level:.2f}"
        return f"≤1e{level:.0f}" if level == height(0) else f"1e{level:.0f}"

    drawn = [
        {
            "label": one.label,
            "style": one.style,
            "points": [
                (x(index), y(height(value)), f"{names[index]}: {value:.3g}")
                for index, value in enumerate(one.values)
                if value is not None
            ],
        }
        for one in series
    ]
    marks_that_fit = 4 if max(map(len, names)) > 4 else 10
    marked = range(0, len(names), math.ceil(len(names) / marks_that_fit))
    return {
        "title": title,
        "across": across,
        "unit": "relative L2" if logarithmic else "loss",
        "series": [one for one in drawn if one["points"]],
        "levels": [(y(float(level)), label(float(level))) for level in levels],
        "marks": [(x(index), names[index]) for index in marked],
    }
