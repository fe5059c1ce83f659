"""Whether a layout can hold a model, found by writing its config and reading that back."""

from typing import Any, NamedTuple

from bridge._hints import Hints
from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.layout import Layout
from bridge._layouts.reading import SETTINGS, Tensors, read_config
from bridge._layouts.reshape import changes_between, widened, within_its_windows
from bridge._layouts.table import Table
from minillm_jax._base.errors import InputError, log, require
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.config_diff import differing_fields

SIZES = ("vocab_size", "d_model", "n_layers", "n_heads", "n_kv_heads", "head_dim", "ffn_dim")
PLAIN = (*SIZES, *SETTINGS, "tie_embeddings")
"""The fields of a Llama with no options."""
ELSEWHERE = "The llama layout holds more models, and the jax layout holds any."


class Fit(NamedTuple):
    snapshot: Snapshot
    layout: Layout
    """The variant that holds it."""
    changes: list[str]
    """The changes to its shape, in words. They keep the function."""
    obstacles: list[str]


def fitted(snapshot: Snapshot, layout: Layout) -> tuple[Snapshot, Layout]:
    """The same function in a shape that the layout can hold, or an error that says why not."""
    fit = best_fit(snapshot, layout)
    if fit.obstacles:
        raise InputError(_why_not(fit, layout))
    if changes := " and ".join(fit.changes):
        require(
            snapshot.optimizer is None,
            f"The {layout.name} layout {changes}. The model is the same, but its training is not; "
            "leave out --with-optimizer, or convert to llama.",
        )
        log.warning("The %s layout %s. The model computes the same.", layout.name, changes)
    if snapshot.optimizer and snapshot.config.dropout and "dropout" not in fit.layout.keys:
        log.warning("The %s layout has no dropout, so training there goes on without.", layout.name)
    return fit.snapshot, fit.layout


def best_fit(snapshot: Snapshot, layout: Layout) -> Fit:
    snapshot, fits = layout._prepared(snapshot), []
    for variant in layout._variants(snapshot.sidecars):
        fits.append(fit := _fit(snapshot, variant))
        if not (fit.obstacles or fit.changes):
            break
    return min(fits, key=lambda fit: (len(fit.obstacles), len(fit.changes)))


def _fit(snapshot: Snapshot, layout: Layout) -> Fit:
    ours, fit = snapshot.config, snapshot
    try:
        theirs = _read_back(snapshot, layout)
    except InputError as error:
        return Fit(snapshot, layout, [], [str(error).removesuffix(".")])
    differing = differing_fields(ours, theirs)
    if "windows" in differing and not theirs.windows:
        fit = within_its_windows(fit)
    if differing.keys() & {"n_kv_heads", "ffn_dim", "tie_embeddings"}:
        fit = widened(
            fit,
            n_kv_heads=theirs.n_kv_heads if theirs.n_kv_heads % ours.n_kv_heads == 0 else 0,
            ffn_dim=max(theirs.ffn_dim, ours.ffn_dim),
            untie=not theirs.tie_embeddings,
        )
    obstacles = [
        f"{name} is {one}, where {layout.name} has {other}"
        for name, (one, other) in differing_fields(fit.config, theirs).items()
    ]
    return Fit(fit, layout, changes_between(ours, fit.config), obstacles)


def unsaid_by(layout: Layout, config: ModelConfig) -> dict[str, Any]:
    """The hints that reading this model back from the layout will need."""
    has_a_place = {*layout.keys, *layout.fixed, *layout.defaults}
    return layout._unsaid(config) | {
        name: getattr(config, name) for name in ("n_heads", *SETTINGS) if name not in has_a_place
    }


def _read_back(snapshot: Snapshot, layout: Layout) -> ModelConfig:
    config, written = snapshot.config, layout._config(snapshot.config, snapshot.sidecars)
    hints = Hints(**unsaid_by(layout, config))
    stated = ConfigReader(f"the {layout.name} layout", written, hints, layout._usual())
    tied = layout.fixed.get("tie_embeddings", config.tie_embeddings)
    return read_config(stated, Tensors(layout, Table(layout, config).shapes), tied)


def _why_not(fit: Fit, layout: Layout) -> str:
    config = fit.snapshot.config
    if not layout._variants({})[1:]:
        return (
            f"The {layout.name} layout would compute another function: {'; '.join(fit.obstacles)}. "
            + ELSEWHERE
        )
    plain = {name: getattr(config, name) for name in PLAIN}
    options = differing_fields(config, ModelConfig(**plain))
    return (
        f"No family in the {layout.name} layout has this model's options: {', '.join(options)}. "
        f"In the nearest, {'; '.join(fit.obstacles)}. Keep it in the jax layout."
    )
