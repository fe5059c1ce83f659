"""LoRA: every weight stays as it is, and chosen projections learn a change of low rank."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr

from minillm_jax._base.errors import InputError, require
from minillm_jax._checkpoint.adapter import KERNEL, A, B
from minillm_jax._checkpoint.run_folder import WEIGHTS
from minillm_jax._model import traits
from minillm_jax._model.calls import for_inference
from minillm_jax._model.foreign import blocks_of
from minillm_jax._model.layers import Linear
from minillm_jax._model.skeleton import Arrays
from minillm_jax._model.transforms import intercept
from minillm_jax._ops import linear
from minillm_jax._ops.execution import Execution
from minillm_jax._train.trainee import Trainee

PEFTS_NAMES = {
    **{f"{name}_proj": (f"attention.{name}",) for name in "qkv"},
    **{f"{name}_proj": (f"ffn.{name}",) for name in ("gate", "up", "down")},
    "o_proj": ("attention.out",),
    "qkv_proj": ("attention.q", "attention.k", "attention.v"),
    "gate_up_proj": ("ffn.gate", "ffn.up"),
}
PEFTS_PATH = re.compile(r"(?:[\w.]*?(layers\.\d+\.))?(?:self_attn\.|mlp\.)?(\w+_proj)")
EVERY_ONE = ("all", "all-linear")
STREAM = 1  # Sets its draws apart from others that follow the seed.


def _adapted(call: Callable[..., Any], layer: Any, x: Any, *more: Any, **options: Any) -> Any:
    """The call of a layer with its low-rank change."""
    a, b = layer.lora_a[...], layer.lora_scale * layer.lora_b[...]
    if call not in (Linear.__call__, nnx.Linear.__call__):
        # A subclass may do anything with its weight, so it is called with the changed one.
        change = jnp.matmul(layer.lora_b[...], a, precision="highest")
        weight = layer.weight.replace(layer.weight[...] + layer.lora_scale * change)
        vars(plain := object.__new__(type(layer))).update(vars(layer), weight=weight)
        return call(plain, x, *more, **options)
    y, execution = (
        call(layer, x, *more, **options),
        getattr(layer, "_execution", None) or Execution(),
    )
    change = linear(execution, linear(execution, x.reshape(-1, x.shape[-1]), a), b)
    return y + change.reshape(y.shape).astype(y.dtype)


def with_lora(
    model: Trainee,
    rank: int,
    alpha: float,
    targets: Sequence[str],
    seed: int,
    time: int,
    held: Collection[str],
) -> Trainee:
    """`held` are the arrays of a run under way, which keeps the adapters that it has."""
    copy, random = nnx.clone(model.trained), np.random.default_rng([seed, STREAM])
    chosen = {
        n: x for n, x in _chosen(copy, targets, time).items() if not held or WEIGHTS + n + A in held
    }
    for name, layer in chosen.items():
        if isinstance(layer, Linear):
            (rows, columns), axes = layer.weight.shape, layer.weight.get_metadata("axes", None)
        else:
            (columns, rows), axes = layer.kernel.shape, None
        require(rank <= max(rows, columns), f"lora_rank {rank} is past {name}'s size; lower it.")
        of_rows, of_columns = axes or (None, None)
        a = random.uniform(-1, 1, (rank, columns)) * columns**-0.5  # As peft draws it.
        intercept(layer, _adapted)
        layer.lora_scale = alpha / rank
        layer.lora_a = nnx.Param(a.astype(np.float32), axes=(None, of_columns))
        layer.lora_b = nnx.Param(np.zeros((rows, rank), np.float32), axes=(of_rows, None))

    def merged(arrays: Arrays) -> Arrays:
        wide = {name: arrays[name].astype(jnp.float32) for name in model.skeleton.weights}
        for name in chosen:
            change = jnp.matmul(arrays[name + B], arrays[name + A], precision="highest")
            matrix, change = (name, change) if name in wide else (name + KERNEL, change.T)
            wide[matrix] += alpha / rank * change
        return model.unwrap(arrays | wide)

    constants = model.constants | model.skeleton.weights.keys()
    return dataclasses.replace(model, wrapped=copy, constants=frozenset(constants), unwrap=merged)


def _chosen(module: nnx.Module, targets: Sequence[str], time: int) -> dict[str, Any]:
    parts = {
        ".".join(map(str, at)): x for at, x in nnx.iter_modules(module) if isinstance(x, Linear)
    }
    usual = parts = parts or _flaxs_layers(module, time)
    require(
        parts,
        f"LoRA changes our layers.Linear or nnx.Linear, and {type(module).__name__} has none.",
    )
    if not traits.has_our_layers(module):  # As in peft, the head is left out.
        inside = [x for block in blocks_of(module) for _, x in nnx.iter_modules(block)]
        usual = {n: x for n, x in parts.items() if any(x is y for y in inside)} or parts
    chosen = set()
    for target in targets or EVERY_ONE:
        endings = _endings(target)
        found = {*usual} if target in EVERY_ONE else {x for x in parts if f".{x}".endswith(endings)}
        if not found:
            known = sorted({name.rpartition(".")[2] for name in parts})
            pefts = [x for x in PEFTS_NAMES if any(f".{n}".endswith(_endings(x)) for n in parts)]
            nearest = difflib.get_close_matches(target, [*known, *pefts], 1, 0)[0]
            raise InputError(
                f"lora_targets: no projection's name ends in {target!r}; they end in "
                f"{', '.join(known)}. Did you mean {nearest!r}?"
            )
        chosen |= found
    return {name: layer for name, layer in parts.items() if name in chosen}


def _flaxs_layers(module: nnx.Module, time: int) -> dict[str, Any]:
    """Those whose kernel only they read. Anything else that did would miss the change."""

    def found(owner: nnx.Module) -> dict[str, Any]:
        parts = ((".".join(map(str, at)), x) for at, x in nnx.iter_modules(owner))
        return {name: x for name, x in parts if type(x) is nnx.Linear and x.kernel.ndim == 2}

    blind = for_inference(module)
    for layer in found(blind).values():
        intercept(layer, _without_its_kernel)
    program, names = traits.traced_logits(blind, time, Execution())
    _, is_read = dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars))
    read = {name for name, used in zip(names, is_read[1:], strict=True) if used}
    return {name: x for name, x in found(module).items() if name + KERNEL not in read}


def _without_its_kernel(_: Any, layer: Any, x: Any, *more: Any, **options: Any) -> Any:
    return jnp.broadcast_to(x.sum(-1, keepdims=True), (*x.shape[:-1], layer.out_features))


def _endings(target: str) -> tuple[str, ...]:
    pefts = PEFTS_PATH.fullmatch(target)
    ours = [f".{pefts[1] or ''}{name}" for name in PEFTS_NAMES.get(pefts[2], ())] if pefts else []
    return f".{target}", *ours
