"""LoRA: every weight stays as it is, and chosen projections learn a change of low rank."""

import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from minillm_jax._errors import InputError, require
from minillm_jax._model.pure import Split
from minillm_jax._model.skeleton import Arrays
from minillm_jax._ops import linear
from minillm_jax._storage.adapter import A, B
from minillm_jax._train.trainee import Trainee
from minillm_jax.layers import Linear, _run_of

PEFTS_NAMES = {
    **{f"{name}_proj": f"attention.{name}" for name in "qkv"},
    **{f"{name}_proj": f"ffn.{name}" for name in ("gate", "up", "down")},
    "o_proj": "attention.out",
}
EVERY_ONE = ("all", "all-linear")
STREAM = 1  # Sets its draws apart from others that follow the seed.


class LowRank(Linear):
    lora_a: nnx.Param
    lora_b: nnx.Param
    scale: float

    def __call__(self, x: Float[Array, "*rest in"]) -> Float[Array, "*rest out"]:
        y, change = super().__call__(x), x.reshape(-1, x.shape[-1])
        for factor in (self.lora_a[...], self.scale * self.lora_b[...]):
            change = linear(_run_of(self), change, factor)
        return y + change.reshape(y.shape).astype(y.dtype)


def with_lora(
    model: Trainee, rank: int, alpha: float, targets: Sequence[str], seed: int
) -> Trainee:
    copy, random = Split.of(model.trained).module(), np.random.default_rng([seed, STREAM])
    chosen = _chosen(copy, targets)
    for name, layer in chosen.items():
        (rows, columns), axes = layer.weight.shape, layer.weight.get_metadata("axes", None)
        require(rank <= max(rows, columns), f"lora_rank {rank} is past {name}'s size; lower it.")
        of_rows, of_columns = axes or (None, None)
        a = random.uniform(-1, 1, (rank, columns)) * columns**-0.5  # As peft draws it.
        layer.__class__, layer.scale = LowRank, alpha / rank
        layer.lora_a = nnx.Param(a.astype(np.float32), axes=(None, of_columns))
        layer.lora_b = nnx.Param(np.zeros((rows, rank), np.float32), axes=(of_rows, None))

    def merged(arrays: Arrays) -> Arrays:
        wide = {name: arrays[name].astype(jnp.float32) for name in model.skeleton.weights}
        for name in chosen:
            change = jnp.matmul(arrays[name + B], arrays[name + A], precision="highest")
            wide[name] += alpha / rank * change
        return model.unwrap(arrays | wide)

    constants = model.constants | model.skeleton.weights.keys()
    return dataclasses.replace(model, wrapped=copy, constants=frozenset(constants), unwrap=merged)


def _chosen(module: nnx.Module, targets: Sequence[str]) -> dict[str, Any]:
    parts = {".".join(map(str, at)): x for at, x in nnx.iter_modules(module) if type(x) is Linear}
    require(parts, f"LoRA changes our layers.Linear, and {type(module).__name__} has none.")
    chosen = set()
    for target in targets or EVERY_ONE:
        ending = f".{PEFTS_NAMES.get(target, target)}"
        found = {name for name in parts if target in EVERY_ONE or f".{name}".endswith(ending)}
        if not found:
            endings = sorted({name.rpartition(".")[2] for name in parts})
            nearest = difflib.get_close_matches(target, [*endings, *PEFTS_NAMES], 1, 0)[0]
            raise InputError(
                f"lora_targets: no projection's name ends in {target!r}; they end in "
                f"{', '.join(endings)}. Did you mean {nearest!r}?"
            )
        chosen |= found
    return {name: layer for name, layer in parts.items() if name in chosen}
