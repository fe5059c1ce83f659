"""Everything that a step changes, as named groups of named arrays: laid out, begun and restored."""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from minillm_jax._checkpoint.run_folder import (
    BASE,
    MOMENTS,
    VARIABLES,
    WEIGHTS,
    RunFolder,
    prefixed,
)
from minillm_jax._model.skeleton import Arrays, ArraySpec, shape_faults, shapes_of
from minillm_jax._ops.sharding import Axes, parameter_sharding
from minillm_jax._train import hosts
from minillm_jax._train.objective import Objective
from minillm_jax._train.optim.optimizers import Optimizer


class TrainState(NamedTuple):
    weights: Arrays
    variables: Arrays
    """The module's counters, running statistics and random keys."""
    optimizer: Arrays
    """Under their whole stored names, such as `mu.embed`."""

    @property
    def of_module(self) -> Arrays:
        return self.weights | self.variables

    def trainable(self, frozen: Container[str]) -> Arrays:
        return {name: weight for name, weight in self.weights.items() if name not in frozen}

    def stored(self) -> Arrays:
        return (
            prefixed(WEIGHTS, self.weights) | prefixed(VARIABLES, self.variables) | self.optimizer
        )

    def parted(self, constants: Container[str]) -> tuple["TrainState", "TrainState"]:
        """What a run stores once, and what each checkpoint holds."""
        base = {name: weight for name, weight in self.weights.items() if name in constants}
        return TrainState(base, {}, {}), self._replace(weights=self.trainable(constants))

    def shardings(self) -> Any:
        return jax.tree.map(lambda array: array.sharding, self)


def blank_arrays(slots: dict[str, ArraySpec], mesh: Mesh | None) -> dict[str, Any]:
    """Shapes, dtypes and shardings, with no values."""
    return {name: _blank(slot.shape, slot.dtype, slot.axes, mesh) for name, slot in slots.items()}


def blank_state(objective: Objective, optimizer: Optimizer) -> TrainState:
    """An array of the optimizer that has a weight's name and shape is split as that weight is."""
    slots, mesh = objective.skeleton.weights, objective.execution.mesh
    state = TrainState(
        blank_arrays(slots, mesh), blank_arrays(objective.skeleton.variables, mesh), {}
    )

    def axes_of(name: str, shape: Shape) -> Axes | None:
        endings = (name.split(".", count)[-1] for count in range(1, name.count(".") + 1))
        owners = (slots[ending] for ending in endings if ending in slots)
        return next((slot.axes for slot in owners if slot.shape == shape), None)

    shapes = jax.eval_shape(optimizer.init, state.trainable(objective.frozen))
    return state._replace(
        optimizer={
            name: _blank(x.shape, x.dtype, axes_of(name, x.shape), mesh)
            for name, x in shapes.items()
        }
    )


def first_state(
    arrays: Arrays, blank: TrainState, optimizer: Optimizer, frozen: Container[str]
) -> TrainState:
    weights, variables = ({name: arrays[name] for name in group} for group in blank[:2])
    state = TrainState(weights, variables, {})
    begin = jax.jit(optimizer.init, out_shardings=blank.shardings().optimizer)
    return state._replace(optimizer=begin(state.trainable(frozen)))


def restored_state(
    run_dir: RunFolder, blank: TrainState, constants: Container[str]
) -> tuple[TrainState, int]:
    """From the newest checkpoint that every host can read whole, with its step."""
    base, changing = blank.parted(constants)
    base = restored(run_dir.path / BASE, base) if base.weights else base
    damaged = []
    for step in reversed(run_dir.steps_on_disk()):
        try:
            state = restored(run_dir.checkpoint_path(step), changing)
        except DamagedCheckpoint as error:
            log.warning("%s Falling back to the one before.", error)
            damaged.append(step)
            continue
        if base.weights:
            with hosts.all_or_fail():
                run_dir.base(of=Checkpoint(run_dir.checkpoint_path(step)))
        with hosts.all_or_fail():  # Only now, or a run with none left would silently start afresh.
            for later in damaged if hosts.is_first() else ():
                run_dir.set_aside(later)
        return state._replace(weights=base.weights | state.weights), step
    raise InputError(
        f"Every checkpoint in {run_dir.path} is damaged; restore one, or choose another --out."
    )


def restored(folder: epath.Path, blank: TrainState) -> TrainState:
    with hosts.all_or_fail(DamagedCheckpoint):
        checkpoint = Checkpoint(folder)
    _require_same_arrays(checkpoint, blank)
    with hosts.all_or_fail(DamagedCheckpoint):
        arrays = checkpoint.restore({name: x.sharding for name, x in blank.stored().items()})
    checkpoint.verify(arrays)
    groups = (
        {name: arrays[prefix + name].astype(x.dtype) for name, x in group.items()}
        for prefix, group in zip((WEIGHTS, VARIABLES, ""), blank, strict=True)
    )
    return TrainState(*groups)


def _require_same_arrays(checkpoint: Checkpoint, blank: TrainState) -> None:
    stored, wanted = checkpoint.lazy(""), blank.stored()
    # A run that was converted with its optimizer has moments for what is now frozen too.
    spare = {group + name for group in MOMENTS for name in blank.weights} - wanted.keys()
    if any(name.startswith(MOMENTS) for name in wanted):
        stored = {name: array for name, array in stored.items() if name not in spare}
    for whose, is_modules in (("module", True), ("optimizer", False)):
        found, expected = (
            {n: x for n, x in arrays.items() if n.startswith((WEIGHTS, VARIABLES)) == is_modules}
            for arrays in (stored, wanted)
        )
        faults = shape_faults(shapes_of(found), shapes_of(expected)) or "; ".join(
            f"{name} is {found[name].dtype}, not {array.dtype}"
            for name, array in expected.items()
            if found[name].dtype != array.dtype and not name.startswith((WEIGHTS, *MOMENTS))
        )
        require(
            not faults,
            f"The arrays in {checkpoint.folder} are not this {whose}'s ({faults}). Give the "
            f"{whose} that the run began with, or choose another --out.",
        )


def _blank(shape: Shape, dtype: Any, axes: Axes | None, mesh: Mesh | None) -> Any:
    if axes is None and not jnp.issubdtype(dtype, jnp.inexact):
        axes = ()  # Counters and random keys stay whole.
    layout = None if mesh is None else parameter_sharding(mesh, axes, shape)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=layout)
