"""transformers renames tensors and stacks experts as it loads them. Files keep the old form."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bridge._match.formula import Formula
from bridge._match.names import generalised, rule_for, with_a_star, without_a_star
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray

StoredAs = dict[str, tuple[str, ...]]


def stored_names(module: Any) -> StoredAs:
    """For each tensor that `save_pretrained` writes otherwise, the pieces that it lies in."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not (hasattr(loading, "revert_weight_conversion") and hasattr(module, "save_pretrained")):
        return {}
    try:
        return _pieces(module, functools.partial(loading.revert_weight_conversion, module))  # type: ignore[union-attr]
    except Exception:  # Not all of its conversions can be undone. Such files are refused by name.
        return {}


def _pieces(module: Any, revert: Callable[[dict[str, Any]], dict[str, Any]]) -> StoredAs:
    import torch

    state, rules = module.state_dict(), {}
    unchanged = revert(dict(state)).keys() & state.keys()
    for name, tensor in state.items():
        stored = {} if name in unchanged else revert({name: tensor})
        # Experts in the order of their numbers, and each one's pieces in either order.
        for reverse in (False, True) if stored else ():
            own = sorted(sorted(stored, reverse=reverse), key=_expert)
            if torch.equal(torch.cat([stored[x].flatten() for x in own]), tensor.flatten()):
                rule = with_a_star(Formula(tuple(own)), stored)
                if stored[own[0]].shape == tensor.shape or "*" in rule.torch[0]:
                    rules[name] = rule
    return {name: rule.torch for name, rule in generalised(rules).items()}


def _expert(name: str) -> list[int]:
    return [int(part) for part in name.split(".") if part.isdecimal()]


def pieces_of(name: str, stored_as: StoredAs) -> Formula | None:
    found = rule_for(name, {key: Formula(names) for key, names in stored_as.items()})
    return found[1] if found else None


def as_loaded(tensors: Lazy, wanted: Mapping[str, Formula]) -> Lazy:
    """With each wanted tensor in place of its pieces, if those are all there."""
    tensors = dict(tensors)
    for name, rule in wanted.items():
        names = without_a_star(rule, tensors).torch
        if name in tensors or not all(one in tensors for one in names):
            continue
        parts = [tensors.pop(one) for one in names]
        if "*" not in rule.torch[0]:
            [tensors[name]] = parts
            continue
        rows = sum(part.shape[0] for part in parts[: len(rule.torch)])
        shape = len(parts) // len(rule.torch), rows, *parts[0].shape[1:]
        tensors[name] = LazyArray(shape, parts[0].dtype, functools.partial(_stacked, parts, shape))
    return tensors


def _stacked(parts: list[LazyArray], shape: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([part.read() for part in parts]).reshape(shape)
