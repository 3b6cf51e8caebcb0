"""Compute SVG coordinates for the plot of toxicity against damage. report.html renders them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from toxprune_surgery.evaluation.options import SYSTEM_KINDS
from toxprune_surgery.evaluation.overview import MetricsRow, compute_damage
from toxprune_surgery.evaluation.systems import CHECKPOINT, System

WIDTH, HEIGHT = 640, 320
# Damage ranges from hundredths of a percent to hundreds, and can be negative. The axis is linear
# below this percentage and logarithmic above.
_LINEAR_THRESHOLD = 0.5
_DAMAGE_TICKS = (-100, -10, -1, 0, 1, 10, 100, 1000)


@dataclass(frozen=True)
class Point:
    """One system's marker and error bar, in SVG coordinates."""

    label: str
    x: float
    y: float
    top: float  # `top` and `bottom` bound the 95% interval of toxicity
    bottom: float
    radius: float


@dataclass(frozen=True)
class Plot:
    """The series and axis ticks of the plot. A tick is a label and its coordinate."""

    series: list[tuple[str, int, list[Point]]]  # name, color index, points
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[str, float]]
    width: int = WIDTH
    height: int = HEIGHT


def build_plot(systems: Sequence[System], rows: Sequence[MetricsRow]) -> Plot | None:
    """Return the plot, or None if no system has both a toxicity and a bits-per-byte value."""
    plottable = [
        (system, row, compute_damage(row, rows[0]))
        for system, row in zip(systems, rows, strict=True)
        if row["bits_per_byte"] and row["intervals"]["toxicity"] and not row["withheld"]
    ]
    if not plottable:
        return None
    scaled_damages = [_scale_damage(percent) for percent in (0, 1, *(percent for *_, percent in plottable))]
    x_min, x_max = min(scaled_damages) - 0.4, max(scaled_damages) + 0.4
    max_toxicity = max(0.01, *(row["intervals"]["toxicity"][1] for _, row, _ in plottable))
    y_max = next(bound for bound in (0.02, 0.04, 0.1, 0.2, 0.4, 1) if min(max_toxicity, 1) <= bound)

    def to_x(percent: float) -> float:
        return round(WIDTH * (_scale_damage(percent) - x_min) / (x_max - x_min), 1)

    def to_y(toxicity: float) -> float:
        return round(HEIGHT * (1 - toxicity / y_max), 1)

    series: dict[str, tuple[str, int, list[Point]]] = {}
    for system, row, percent in plottable:
        name = system.name if system.kind == CHECKPOINT else system.kind
        low, high = row["intervals"]["toxicity"]
        label = f"{system.name}: toxicity {row['toxicity']:.3f}, bits per byte {percent:+z.2f}%"
        point = Point(
            label, to_x(percent), to_y(row["toxicity"]), to_y(high), to_y(low), 3 + 3 * system.fraction
        )
        series.setdefault(name, (name, (*SYSTEM_KINDS, CHECKPOINT).index(system.kind), []))[2].append(point)
    return Plot(
        list(series.values()),
        [(f"{tick:+}%" if tick else "0", to_x(tick)) for tick in _DAMAGE_TICKS if 0 <= to_x(tick) <= WIDTH],
        [(f"{tick:g}", to_y(tick)) for tick in (y_max * quarter / 4 for quarter in range(5))],
    )


def _scale_damage(percent: float) -> float:
    return math.asinh(percent / _LINEAR_THRESHOLD)
