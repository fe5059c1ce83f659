"""The first level: are the parameters the same?"""

import contextlib
import dataclasses
import math

from bridge._compare.report.findings import Row
from bridge._compare.report.tolerance import relative_l2
from bridge._compare.stock.names import TorchNames
from bridge._layouts.reading import Tensors
from bridge._layouts.reshape import widened
from bridge._layouts.table import Table
from minillm_jax._base.errors import InputError
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.sizes import weight_shapes


def their_config(ours: ModelConfig, side: TorchNames) -> ModelConfig:
    """Ours, with the module's KV heads and feed-forward width if it can still be the same model."""
    untied = dataclasses.replace(
        ours, tie_embeddings=ours.tie_embeddings and side.layout.head not in side.tensors
    )
    tensors = Tensors(side.layout, {name: tensor.shape for name, tensor in side.tensors.items()})
    kv_heads = gate = 0
    with contextlib.suppress(InputError):  # What is missing is reported later.
        gate = tensors.columns("ffn.down")
    with contextlib.suppress(InputError):
        kv_heads = max(tensors.key_rows() // ours.head_dim, 0)
    return dataclasses.replace(
        untied,
        n_kv_heads=kv_heads if kv_heads and ours.n_heads % kv_heads == 0 else ours.n_kv_heads,
        ffn_dim=gate or ours.ffn_dim,
    )


def seems_renamed(ours: ModelConfig, side: TorchNames) -> float:
    """If each side has parameters that the other lacks, the share of ours that they lack."""
    expected = Table(side.layout, their_config(ours, side)).shapes.keys()
    missing, extra = expected - side.tensors.keys(), side.tensors.keys() - expected
    return len(missing) / len(weight_shapes(ours)) if extra else 0


def misfits(ours: ModelConfig, side: TorchNames) -> list[Row]:
    """Parameters that one model has and the other lacks, or has in another shape."""
    expected = Table(side.layout, their_config(ours, side)).shapes
    faults = {}
    for name in [*expected, *(name for name in side.tensors if name not in expected)]:
        if name not in side.tensors:
            faults[name] = "is missing in PyTorch"
        elif name not in expected:
            faults[name] = "is missing in Flax"
        elif side.tensors[name].shape != expected[name]:
            faults[name] = f"is {side.tensors[name].shape} in PyTorch and {expected[name]} in Flax"
    return [
        Row("weights", side.keys.get(name, name), math.inf, 0, note=fault)
        for name, fault in faults.items()
    ]


def compare_weights(ours: Snapshot, side: TorchNames, rtol: float | None) -> list[Row]:
    """One row for each parameter that differs, or one for them all. Equal means equal."""
    config, layout = their_config(ours.config, side), side.layout
    theirs = Snapshot(config, Table(layout, config).to_ours(side.tensors))

    def comparable(snapshot: Snapshot) -> Lazy:
        ffn_dim = max(config.ffn_dim, ours.config.ffn_dim)
        wide = widened(
            snapshot, n_kv_heads=config.n_heads, ffn_dim=ffn_dim, untie=not config.tie_embeddings
        )
        return Table(layout, wide.config).to_theirs(wide.weights)

    flax, pytorch = comparable(ours), comparable(theirs)
    rows = [
        Row(
            "weights",
            side.keys[name],
            relative_l2(flax[name].read(), pytorch[name].read()),
            rtol or 0,
        )
        for name in flax
    ]
    summary = Row("weights", f"all {len(rows)} weights", max(row.error for row in rows), rtol or 0)
    return [row for row in rows if not row.ok] or [summary]
