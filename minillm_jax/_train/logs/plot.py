"""Pictures of one or several runs' metrics."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minillm_jax._base.errors import import_extra, require
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._io.paths import locate, make_folder, write_whole
from minillm_jax._train.logs.metrics import METRICS, read_metrics

PANELS = {
    "loss": "Loss (dots: validation)",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens per second",
}
AXES = {"step": "Step", "tokens": "Tokens", "time": "Minutes of training steps"}
POINTS_PER_CURVE = 200
OF_A_SET = "val_loss/"
MARKERS = "^sDvP*X<>"


def plot(runs: Sequence[str], out: str, by: str = "step") -> None:
    figure = import_extra("matplotlib.figure", "plots", "Plotting").Figure(
        (13, 4), layout="constrained"
    )
    formats = figure.canvas.get_supported_filetypes()
    require(locate(out).suffix[1:].lower() in formats, f"{out} must end in .png, .svg or .pdf.")
    panels = dict(zip(PANELS, figure.subplots(1, len(PANELS)), strict=True))
    curves, labels = [], []
    for index, run in enumerate(runs):
        rows = read_metrics(locate(run))
        require(rows, f"{run} has no steps in a {METRICS}; name a run folder that has trained.")
        colour, steps = f"C{index % 10}", _places(run, rows, by)
        for name, axes in panels.items():
            values = np.array([row.get(name, np.nan) for row in rows], float)
            axes.plot(steps, values, color=colour, alpha=0.2, linewidth=0.8)
            groups = np.array_split(np.stack([steps, values], 1), min(len(rows), POINTS_PER_CURVE))
            means = np.array([group.mean(0) for group in groups]).T
            [curve] = axes.plot(*means, color=colour, marker="." if len(rows) == 1 else "")
        sets = _draw_validation(panels["loss"], steps, rows, colour)
        curves += [curve, *sets.values()]
        labels += [run, *(f"{run}: {name}" if len(runs) > 1 else name for name in sets)]
    for name, axes in panels.items():
        axes.set(title=PANELS[name], xlabel=AXES[by])
        axes.xaxis.get_major_locator().set_params(integer=by != "time")
        axes.grid(alpha=0.3)
        if not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
            axes.set(xticks=[], yticks=[])
        if name != "loss":
            axes.set_ylim(bottom=0)
    legend = figure.legend(
        curves, labels, loc="outside lower center", ncols=min(len(labels), 4), frameon=False
    )
    for label in legend.get_texts():
        label.set_parse_math(False)  # A $ in a folder's name is not mathematics.
    picture = io.BytesIO()
    figure.savefig(picture, format=locate(out).suffix[1:].lower(), dpi=120)
    make_folder(locate(out).parent)
    write_whole(locate(out), picture.getvalue())


def _places(run: str, rows: Sequence[Mapping[str, Any]], by: str) -> np.ndarray:
    steps = np.array([row["step"] for row in rows], float)
    if by == "step":
        return steps
    folder = RunFolder(locate(run))
    settings = (folder.exists() and folder.record().settings) or {}
    require(
        settings.get("seq_len"), f"{run} does not say how many tokens a step has; plot by step."
    )
    tokens = settings["batch_size"] * settings["seq_len"]
    if by == "tokens":
        return steps * tokens
    rates = [row.get("tokens_per_s") for row in rows]
    require(all(rates), f"{run} lacks the speed of some steps; plot by step or by tokens.")
    return np.cumsum(tokens / np.array(rates)) / 60


def _draw_validation(
    axes: Any, places: np.ndarray, rows: Sequence[Mapping[str, Any]], colour: str
) -> dict[str, Any]:
    """Returns the line of each set, if there are several."""

    def draw(key: str, style: str, **more: Any) -> Any:
        points = [
            (at, x[key]) for at, x in zip(places, rows, strict=True) if x.get(key) is not None
        ]
        return axes.plot(*np.reshape(points, (-1, 2)).T, style, color=colour, **more)[0]

    draw("val_loss", "o", markeredgecolor="white", zorder=3)
    keys = list({key: None for row in rows for key in row if key.startswith(OF_A_SET)})
    return {
        key.removeprefix(OF_A_SET): draw(key, f"{marker}:", markerfacecolor="white", linewidth=1)
        for key, marker in zip(keys if len(keys) > 1 else [], itertools.cycle(MARKERS))
    }
