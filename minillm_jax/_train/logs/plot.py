"""Pictures of one or several runs' metrics."""

import fnmatch
import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minillm_jax._base.errors import InputError, import_extra, require, some_of
from minillm_jax._io.paths import locate, make_folder, write_whole
from minillm_jax._train.logs.history import UNKNOWN, Cost, History

TITLES = {
    "loss": "Loss (dots: validation)",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens per second",
}
AXES = {"step": "Step", "tokens": "Tokens", "flops": "FLOPs", "time": "Minutes of training steps"}
POINTS_PER_CURVE = 200
OF_A_SET = "val_loss/"
MARKERS = "^sDvP*X<>"
ACROSS, MOST_PANELS = 3, 30


def plot(
    runs: Sequence[str],
    out: str,
    by: Cost = "step",
    metrics: Sequence[str] = (),
    log_x: bool = False,
    log_y: bool = False,
) -> None:
    """Each of the `metrics` gets a panel, and one that is a pattern draws all that it matches."""
    wanted, histories = list(dict.fromkeys(metrics or TITLES)), list(map(History.of, runs))
    require(len(wanted) <= MOST_PANELS, f"Name up to {MOST_PANELS} metrics, or a pattern of them.")
    known = list(dict.fromkeys(name for history in histories for name in history.metrics))
    for pattern in metrics:
        require(
            _matching(pattern, known),
            f"No run has logged {pattern}; there are {some_of(known, 30)}.",
        )
    across, down = min(len(wanted), ACROSS), math.ceil(len(wanted) / ACROSS)
    figure = import_extra("matplotlib.figure", "plots", "Plotting").Figure(
        (max(13 * across / ACROSS, 6.5), 4 * down), layout="constrained"
    )
    lines = import_extra("matplotlib.lines", "plots", "Plotting")
    formats = figure.canvas.get_supported_filetypes()
    require(locate(out).suffix[1:].lower() in formats, f"{out} must end in .png, .svg or .pdf.")
    panels = {name: figure.add_subplot(down, across, at) for at, name in enumerate(wanted, 1)}
    legend: list[tuple[Any, str]] = []
    dotted: dict[str, dict[str, Any]] = {name: {} for name in wanted}
    for index, history in enumerate(histories):
        if (places := history.spent(by)) is None:
            raise InputError(f"{history.name} {UNKNOWN[by]}; plot by step.")
        colour, sets = f"C{index % 10}", {}
        for pattern, axes in panels.items():
            names = _matching(pattern, known)
            for name, marker in zip(names, itertools.cycle(f"o{MARKERS}")):
                if name in history.metrics:
                    is_alone = name == pattern
                    if _draw(axes, places, history.values(name), colour, marker, is_alone):
                        dotted[pattern][name] = lines.Line2D([], [], color="gray", marker=marker)
        if "loss" in panels:
            sets = _draw_validation(panels["loss"], places, history, colour)
        legend.append((lines.Line2D([], [], color=colour), history.name))
        legend += [(line, f"{history.name}: {x}" if runs[1:] else x) for x, line in sets.items()]
    for name, axes in panels.items():
        _label(axes, name, by, log_x, log_y)
        if (keys := dotted[name]) and name not in keys:
            _as_text(axes.legend(keys.values(), keys, fontsize="small"))
    box = figure.legend(
        *zip(*legend, strict=True),
        loc="outside lower center",
        ncols=min(len(legend), across + 1),
        frameon=False,
    )
    _as_text(box)
    picture = io.BytesIO()
    figure.savefig(picture, format=locate(out).suffix[1:].lower(), dpi=120)
    make_folder(locate(out).parent)
    write_whole(locate(out), picture.getvalue())


def _as_text(legend: Any) -> None:
    for label in legend.get_texts():
        label.set_parse_math(False)  # A $ in a folder's name is not mathematics.


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    return [pattern] if pattern in names else fnmatch.filter(names, pattern)


def _draw(
    axes: Any, places: np.ndarray, values: np.ndarray, colour: str, marker: str, is_alone: bool
) -> bool:
    """What is logged at every step is smoothed. Returns whether it is rarer, and got markers."""
    points = np.stack([places, values], 1)[~np.isnan(values)]
    if len(points) <= max(len(values) // 2, 1):
        axes.plot(*points.T, f"{marker}-", color=colour, markersize=4)
        return True
    if is_alone:
        axes.plot(*points.T, color=colour, alpha=0.2, linewidth=0.8)
    groups = np.array_split(points, min(len(points), POINTS_PER_CURVE))
    means = np.array([group.mean(0) for group in groups]).T
    axes.plot(*means, color=colour, linewidth=1.5 if is_alone else 0.7)
    return False


def _label(axes: Any, name: str, by: Cost, log_x: bool, log_y: bool) -> None:
    axes.set_title(TITLES.get(name, name), parse_math=False)
    axes.set_xlabel(AXES[by])
    axes.xaxis.get_major_locator().set_params(integer=by != "time")
    axes.grid(alpha=0.3, which="both")
    values = np.concatenate([line.get_ydata() for line in axes.lines] + [[]])
    if not np.isfinite(values).any():
        axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    if log_x:
        axes.set_xscale("log")
    if log_y and not (values < 0).any() and (values > 0).any():  # It would hide what is below 0.
        axes.set_yscale("log", nonpositive="mask")
        if np.nanmax(values) < 10 * values[values > 0].min():  # 4 reads better than 4 x 10^0.
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}")
    elif name in ("lr", "tokens_per_s"):
        axes.set_ylim(bottom=0)


def _draw_validation(
    axes: Any, places: np.ndarray, history: History, colour: str
) -> dict[str, Any]:
    """Returns the line of each set, if there are several."""

    def draw(metric: str, style: str, **more: Any) -> Any:
        is_there = ~np.isnan(values := history.values(metric))
        return axes.plot(places[is_there], values[is_there], style, color=colour, **more)[0]

    draw("val_loss", "o", markeredgecolor="white", zorder=3)
    keys = [name for name in history.metrics if name.startswith(OF_A_SET)]
    return {
        key.removeprefix(OF_A_SET): draw(key, f"{marker}:", markerfacecolor="white", linewidth=1)
        for key, marker in zip(keys if len(keys) > 1 else [], itertools.cycle(MARKERS))
    }
