"""Muon's state between `torch.optim.Muon`'s state dict and ours. An AdamW has the other weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge._files.pickles import lazy_tensor
from bridge._layouts.detect import bare_names
from bridge._layouts.table import Table
from minillm_jax._base.errors import require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._model.sizes import weight_shapes
from minillm_jax._model.skeleton import check_shapes, shapes_of
from minillm_jax._train.optim.muon import COEFFICIENTS, ITERATIONS, SMALLEST_NORM
from minillm_jax._train.settings.recipe import Recipe

FIXED: dict[str, Any] = {"nesterov": True, "ns_coefficients": COEFFICIENTS, "eps": SMALLEST_NORM}
FIXED |= {"ns_steps": ITERATIONS}


def apart(saved: Any) -> tuple[Any, dict[str, Any] | None]:
    """AdamW's state dict, and Muon's if the two were saved in a list or a dict."""
    pair = list(saved.values()) if isinstance(saved, dict) else saved
    if isinstance(pair, list | tuple) and len(pair) == 2:
        for one, other in (pair, pair[::-1]):
            groups = other.get("param_groups") if isinstance(other, dict) else None
            if groups and all("ns_steps" in group for group in groups):
                return one, other
    return saved, None


def tables(whole: Table) -> tuple[Table, Table]:
    """The table of AdamW's weights, and that of Muon's."""
    shapes = weight_shapes(whole.config)
    hidden = {name for name, shape in shapes.items() if name.startswith("layers.") and shape[1:]}
    fused = [name for name, ours in whole.names.items() if ours[1:] and ours[0] in hidden]
    require(
        not fused,
        f"{fused[:1]} stacks several matrices, and Muon trains a stack otherwise than its parts; "
        "leave out --with-optimizer.",
    )
    return whole.only(shapes.keys() - hidden), whole.only(hidden)


def import_muon(
    saved: Mapping[str, Any], table: Table, adamws: Mapping[str, Any], step: int, where: str
) -> tuple[Lazy, dict[str, Any]]:
    """Its momentum and its settings. `adamws` is a group of the other optimizer."""
    groups, where = [x for x in saved["param_groups"] if x["params"]], f"the Muon in {where}"
    for group in groups:
        for key, ours in FIXED.items():
            same = np.array_equal(group.get(key), ours)
            require(same, f"{key} is {group.get(key)} in {where}, and ours has {ours}.")
    keys = ("lr", "momentum", "weight_decay", "adjust_lr_fn")
    alike = all(group.get(key) == groups[0].get(key) for group in groups for key in keys)
    require(alike, f"The groups of {where} differ in their settings; ours has one of each.")
    names = list(table.shapes)
    if all("param_names" in group for group in groups):
        given = [name for group in groups for name in group["param_names"]]
        names = list(map(bare_names(table.layout, given, where).__getitem__, given))
    positions = [position for group in groups for position in group["params"]]
    require(
        sorted(names) == sorted(table.shapes)
        and len(positions) == len(names)
        and (len(groups) == 1 or "param_names" in groups[0]),
        f"Ours takes the blocks' {len(table.shapes)} matrices, and {where} must have those, in one "
        "group or with their names.",
    )
    found: Lazy = {}
    for name, position in zip(names, positions, strict=True):
        if (buffer := saved["state"].get(position, {}).get("momentum_buffer")) is not None:
            found[name] = lazy_tensor(buffer, name, where)
        elif step == 0:
            found[name] = LazyArray.of(np.broadcast_to(np.float32(0), table.shapes[name]))
    check_shapes(shapes_of(found), table.shapes, where)
    group, rate = groups[0], "lr" if adamws["lr"] else "initial_lr"
    require(adamws.get(rate) and rate in group, f"Both learning rates in {where} are 0.")
    return table.to_ours(found), {
        "optimizer": "muon",
        "muon_momentum": float(group["momentum"]),
        "muon_lr_scale": float(f"{float(group[rate]) / float(adamws[rate]):.12g}"),
        "muon_weight_decay": float(group["weight_decay"]),
        "muon_scaling": group.get("adjust_lr_fn") or "original",
    }


def export_muon(
    momentum: Lazy, table: Table, recipe: Recipe, adamws: Mapping[str, Any]
) -> dict[str, Any]:
    buffers = table.to_theirs(momentum).values()
    group = {key: rate * recipe.muon_lr_scale for key, rate in adamws.items() if key.endswith("lr")}
    group |= {"weight_decay": recipe.muon_weight_decay, "momentum": recipe.muon_momentum}
    group |= {**FIXED, "adjust_lr_fn": recipe.muon_scaling, "params": list(range(len(buffers)))}
    state = {position: {"momentum_buffer": buffer} for position, buffer in enumerate(buffers)}
    return {"state": state, "param_groups": [group]}
