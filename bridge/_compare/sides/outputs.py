"""Pairs the arrays in two nested outputs, and measures how far apart they are."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from bridge._compare.report.tolerance import relative_l2
from bridge._compare.sides.tree import is_float
from bridge._files.tensors import on_host
from minillm_jax._base.errors import require

Keys = tuple[Any, ...]
RULED_OUT = -1e8
"""A logit below this is a mask, whichever number stands for it."""


class Pair(NamedTuple):
    jax: Keys
    torch: Keys

    @property
    def name(self) -> str:
        return _name(self.torch or self.jax)


def paired(ours: Any, theirs: Any) -> tuple[list[Pair], list[str]]:
    """The pairs, and the outputs that only one side has."""
    found = list(_walk(ours, theirs, (), ()))
    pairs = [one for one in found if isinstance(one, Pair)]
    require(
        pairs,
        f"The outputs have no array in common: the port gives {_described(ours)}, and the module "
        f"{_described(theirs)}. Make the port return one array, or what the module returns.",
    )
    return pairs, [one for one in found if isinstance(one, str)]


def pick(output: Any, keys: Keys) -> Any:
    for key in keys:
        output = _parts(output)[key]
    return output


def main_keys(output: Any) -> Keys:
    """The way to the logits, or else to the first array."""
    key = None if _is_array(output) else _main(_parts(output))
    require(
        _is_array(output) or key is not None, f"The port gives {_described(output)}, not logits."
    )
    return () if key is None else (key,)


def distance(found: Any, expected: Any) -> float:
    """Relative L2, or for integers the share that differ."""
    found, expected = real(on_host(found)), real(on_host(expected))
    if found.shape != expected.shape:
        return math.inf
    if not (is_float(found) or is_float(expected)):
        return float(np.mean(found != expected)) if found.size else 0.0
    masked = ruled_out(expected)
    if masked.any():
        kept = ~(masked & ruled_out(found) & ((found > 0) == (expected > 0)))
        found, expected = found[kept], expected[kept]
    filled = _far_above_the_rest(expected)
    if filled is None:
        return relative_l2(found, expected)
    return float(np.max([relative_l2(found[part], expected[part]) for part in (filled, ~filled)]))


def _far_above_the_rest(array: np.ndarray) -> np.ndarray | None:
    """Such as a mask of -1e4, whose size would drown every error in the other elements."""
    sizes = np.abs(array)
    largest = float(sizes.max(initial=0))
    filled = sizes >= largest / 4
    rest = float(sizes.max(initial=0, where=~filled))
    return filled if largest >= 50 and 1e-3 <= rest <= largest / 16 else None


def ruled_out(array: np.ndarray) -> np.ndarray:
    return np.isinf(array) | (array <= np.float32(RULED_OUT))


def within(output: Any, expected: np.ndarray) -> Any:
    """Without the logits that a padded vocabulary adds."""
    return output if output.shape == expected.shape else output[..., : expected.shape[-1]]


def real(array: np.ndarray) -> np.ndarray:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _walk(ours: Any, theirs: Any, here: Keys, there: Keys) -> Iterator[Pair | str]:
    if _is_array(ours) and _is_array(theirs):
        yield Pair(here, there)
        return
    left, right = _parts(ours), _parts(theirs)
    if _is_array(ours) and (key := _main(right)) is not None:
        yield from _walk(ours, right.pop(key), here, (*there, key))
        yield from _alone({k: v for k, v in right.items() if _is_array(v)}, there, "the module")
        return
    if _is_array(theirs) and (key := _main(left)) is not None:
        yield from _walk(left.pop(key), theirs, (*here, key), there)
        yield from _alone(left, here, "the port")
        return
    keys = [(key, key) for key in right if key in left]
    if not keys and _is_ordered(ours) and _is_ordered(theirs):
        keys = list(zip(left, right, strict=False))
    for one, other in keys:
        yield from _walk(left.pop(one), right.pop(other), (*here, one), (*there, other))
    if not keys and ours is not None and theirs is not None:
        yield f"{_name(there)} (a {type(theirs).__name__} against a {type(ours).__name__})"
    elif not keys:
        yield from _alone({"": ours}, here, "the port")
        yield from _alone({"": theirs}, there, "the module")
    else:
        yield from _alone(left, here, "the port")
        yield from _alone(right, there, "the module")


def _alone(parts: Mapping[Any, Any], keys: Keys, owner: str) -> Iterator[str]:
    for key, part in parts.items():
        if part is not None and not (isinstance(part, tuple | list | Mapping) and len(part) == 0):
            yield f"{_name((*keys, key)).rstrip('.')} (only {owner} has it)"


def _parts(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if hasattr(output, "_asdict"):
        return dict(output._asdict())
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return {"logits": output.logits} if hasattr(output, "logits") else {}


def _main(parts: Mapping[Any, Any]) -> Any:
    arrays = (key for key, part in parts.items() if _is_array(part))
    return "logits" if "logits" in parts else next(arrays, None)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | torch.Tensor | np.ndarray | np.number | float | int)


def _is_ordered(output: Any) -> bool:
    """JAX sorts the keys of a plain dict, so its order says nothing."""
    return not isinstance(output, Mapping) or isinstance(output, OrderedDict)


def _name(keys: Keys) -> str:
    named = keys and isinstance(keys[0], str) and keys[0]
    return ".".join(map(str, keys if named else ("output", *keys)))


def _described(output: Any) -> str:
    keys = ", ".join(map(str, _parts(output)))
    return f"a {type(output).__name__}" + (f" ({keys})" if keys else "")
