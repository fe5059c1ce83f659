"""Any optax transformation, with its state as named arrays. AdamW comes through the same door."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from minillm_jax._base.errors import InputError, require
from minillm_jax._base.types import Shape
from minillm_jax._model.skeleton import Arrays, from_stored, key_kind, path_name, to_stored
from minillm_jax._train.optim.muon import muon
from minillm_jax._train.settings.recipe import ADAMW, MUON, SCHEDULE, Recipe

OptimizerChoice: TypeAlias = (
    str | optax.GradientTransformation | Callable[[optax.Schedule], Any] | None
)

READY_MADE, SCHEDULED = "a ready-made transformation", "a function of the schedule"
OURS = ("optimizer", *ADAMW, *MUON)
UNUSED_SETTINGS = {
    "adamw": MUON,
    "muon": (),
    SCHEDULED: OURS,
    READY_MADE: ("lr", *SCHEDULE, "scale_schedule", "cooldown_from", *OURS),
}


def kind_of(choice: OptimizerChoice) -> str | None:
    """None for one of ours."""
    if choice is None or isinstance(choice, str):
        require(
            choice in (None, "adamw", "muon"),
            f'There is no optimizer {choice!r}; ours are "adamw" and "muon".',
        )
        return None
    require(
        _is_transformation(choice) or callable(choice),
        'optimizer must be "adamw", "muon", an optax transformation, or a function from the '
        f"schedule to one, not a {type(choice).__name__}.",
    )
    return READY_MADE if _is_transformation(choice) else SCHEDULED


@dataclass(frozen=True, eq=False)
class Optimizer:
    transformation: optax.GradientTransformationExtraArgs
    clip_norm: float
    schedule: Recipe | None
    """None if the transformation brings its own rate."""
    is_ours: bool = False
    """Ours are told the step and the rate, and name their own groups of arrays."""
    matrices: tuple[str, ...] = ()
    """The weights that Muon takes."""

    @classmethod
    def of(cls, choice: Any, recipe: Recipe, matrices: Mapping[str, Shape] = {}) -> "Optimizer":
        kind = kind_of(choice)
        if kind is None:
            ours = muon(recipe, matrices, adamw(recipe)) if matrices else adamw(recipe)
            return cls(ours, recipe.clip_norm, recipe, is_ours=True, matrices=tuple(matrices))
        made = (
            choice if kind == READY_MADE else choice(functools.partial(recipe.rate_at, arrays=jnp))
        )
        require(
            _is_transformation(made),
            f"optimizer returned a {type(made).__name__}, not an optax transformation.",
        )
        schedule = None if kind == READY_MADE else recipe
        return cls(optax.with_extra_args_support(made), recipe.clip_norm, schedule)

    def init(self, weights: Arrays) -> Arrays:
        try:
            state = self._named(self.transformation.init(weights))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                "The optimizer does not take the weights, which come as one flat dict by stored "
                f"name, without the frozen ones ({error})."
            ) from error
        # A number of no fixed type would make the first step another program than the rest.
        return {name: jnp.asarray(x, jnp.result_type(x)) for name, x in state.items()}

    def update(
        self, gradients: Arrays, state: Arrays, weights: Arrays, **extras: Any
    ) -> tuple[Arrays, Arrays]:
        """The new weights and the new state."""
        leaves, structure = jax.tree.flatten_with_path(
            jax.eval_shape(self.transformation.init, weights)
        )
        before = [from_stored(state[self._name(path)], key_kind(leaf)) for path, leaf in leaves]
        updates, after = self.transformation.update(
            gradients, jax.tree.unflatten(structure, before), weights, **extras
        )
        found = self._named(after)
        for name in found.keys() | state.keys():
            require(
                name in found
                and name in state
                and jnp.shape(found[name]) == state[name].shape
                and jnp.result_type(found[name], state[name]) == state[name].dtype,
                f"The optimizer's update gives {name} another shape or dtype than its init does.",
            )
        kept = {name: jnp.asarray(found[name], old.dtype) for name, old in state.items()}
        return optax.apply_updates(weights, updates), kept

    def _named(self, state: Any) -> Arrays:
        return {self._name(path): to_stored(x) for path, x in jax.tree.leaves_with_path(state)}

    def _name(self, path: tuple[Any, ...]) -> str:
        return ("" if self.is_ours else "optimizer.") + (path_name(path) or "state")


def adamw(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """Its state is the two moments alone, so checkpoints do not depend on optax's internals."""

    def init(weights: Arrays) -> dict[str, Arrays]:
        return {"mu": optax.tree.zeros_like(weights), "nu": optax.tree.zeros_like(weights)}

    def update(
        gradients: Arrays, state: Any, weights: Any = None, *, steps_done: Any, lr: Any
    ) -> tuple[Arrays, dict[str, Arrays]]:
        decayed = {name: recipe.decay == "all" or w.ndim >= 2 for name, w in weights.items()}
        inner = optax.adamw(
            lr,
            recipe.beta1,
            recipe.beta2,
            recipe.adam_eps,
            weight_decay=recipe.weight_decay,
            mask=decayed,
        )
        adam, *stateless = inner.init(weights)
        moments = (adam._replace(count=steps_done, **state), *stateless)
        updates, (adam, *stateless) = inner.update(gradients, moments, weights)
        return updates, {"mu": adam.mu, "nu": adam.nu}

    return optax.GradientTransformationExtraArgs(init, update)


def _is_transformation(value: object) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")
