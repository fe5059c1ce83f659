"""Pico's learning dynamics: chosen layers' weights, outputs and gradients, under Pico's names."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, Float

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.dynamics_files import Tensors, is_recorded, write_dynamics
from minillm_jax._data.batches.batch import Batch, BatchSource, on_devices
from minillm_jax._model.calls import set_context
from minillm_jax._model.context import Context
from minillm_jax._model.layers import Linear, RMSNorm
from minillm_jax._model.logits import summed_loss
from minillm_jax._model.rope import paired_rows
from minillm_jax._model.skeleton import Arrays, Skeleton, named_arrays
from minillm_jax._model.traits import decoder_config
from minillm_jax._model.transforms import intercept
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import sharding
from minillm_jax._train import hosts
from minillm_jax._train.events import Callback, Event
from minillm_jax._train.settings.config import MonitoringConfig

PREFIX = "_forward_module."  # Lightning Fabric's.
PICOS_NAMES = {
    **{f".attention.{name}": f".attention.{name}_proj" for name in "qkv"},
    **{".attention.out": ".attention.o_proj", ".ffn_norm": ".swiglu_norm", "norm": "output_norm"},
    **{".ffn.gate": ".swiglu.w_0", ".ffn.up": ".swiglu.w_1", ".ffn.down": ".swiglu.w_2"},
}
ROTATED = re.compile(r".*\.attention\.[qk](_norm)?")

Rows = tuple[BatchSource, int]
"""Gives the rows of step 0, and how many there are."""


def chosen_layers(module: nnx.Module, parts: Sequence[str]) -> dict[str, str]:
    """From our name for each to Pico's. One that Pico lacks keeps ours."""
    names, config = {}, decoder_config(module)
    if config and config.n_experts and tuple(parts) == MonitoringConfig.dynamics_layers:
        parts = [x for x in parts if "swiglu" not in x]  # No one matrix sees every token there.
    for name, _ in _layers(module):
        start, rest = re.fullmatch(r"((?:.*\.)?layers\.\d+)?(.*)", name).groups("")  # type: ignore[union-attr]
        names[name] = PREFIX + start + PICOS_NAMES.get(rest, rest)
    known = dict.fromkeys(re.sub(r".*layers\.\d+\.|^_\w+\.", "", x) for x in names.values())
    chosen: dict[str, str] = {}
    for part in parts:
        found = {x: picos for x, picos in names.items() if part in picos or x.endswith(f".{part}")}
        require(found, f"dynamics_layers: no layer's name has {part!r}; there are {[*known]}.")
        chosen |= found
    require(chosen, "dynamics_layers is empty; name a layer.")
    return {name: picos for name, picos in names.items() if name in chosen}


class Dynamics(Callback):
    def __init__(
        self,
        settings: MonitoringConfig,
        module: nnx.Module,
        execution: Execution,
        rows_at_once: int,
        splits: Callable[[int], Mapping[str, Rows]],
        folder: epath.Path,
        is_due: Callable[[int], bool],
    ) -> None:
        assert execution.mesh is not None
        self._settings, self._execution, self._size = settings, execution, rows_at_once
        self._splits, self._folder, self._is_due = splits, folder, is_due
        self._names = chosen_layers(module, settings.dynamics_layers)
        self._skeleton, self._config = Skeleton.of(module), decoder_config(module)
        self._mesh, self._whole = execution.mesh, sharding(execution.mesh)

    def on_start(self, step: int, model: Callable[[], Any]) -> None:
        if self._is_due(step) and not all(hosts.gather(is_recorded(self._folder, step))):
            self._record(step, model())

    def __call__(self, event: Event) -> None:
        if self._is_due(event.step) and event.metrics:  # Those raise if the run diverged.
            self._record(event.step, event.model)

    def _record(self, step: int, model: nnx.Module) -> None:
        arrays = named_arrays(model)
        files = {"weights": self._as_picos({name: arrays[name] for name in self._names})}
        for split, (source, count) in self._splits(step).items():
            whole, outputs = self._weighted(source(0, range(count))), []
            total = {name: jnp.zeros_like(arrays[name], jnp.float32) for name in self._names}
            for at in range(math.ceil(count / self._size)):
                batch = on_devices(functools.partial(self._part, whole), at, self._size, self._mesh)
                total = jax.block_until_ready(self._add_gradients(total, arrays, batch))
                outputs.append(jax.device_get(self._outputs(arrays, batch)))
            joined = {x: np.concatenate([one[x] for one in outputs])[:count].T for x in self._names}
            files[f"{split}_activations"] = {n: x.T for n, x in self._as_picos(joined).items()}
            files[f"{split}_gradients"] = self._as_picos(total)
        with hosts.all_or_fail():
            if hosts.is_first():
                write_dynamics(self._folder, step, files)

    def _weighted(self, batch: Batch) -> Batch:
        """Each token by its share of its small batch's mean, so that any cut gives one sum."""
        size = self._settings.dynamics_batch_size
        parts = np.split(batch.mask, range(size, len(batch.mask), size))
        return batch._replace(mask=np.concatenate([x / max(x.sum(), 1) for x in parts]))

    def _part(self, whole: Batch, number: int, rows: range) -> Batch:
        places = number * self._size + np.array(rows)
        part = jax.tree.map(lambda x: x[np.minimum(places, len(x) - 1)], whole)
        return part._replace(mask=part.mask * (places < len(whole.mask))[:, None])

    @functools.cached_property
    def _add_gradients(self) -> Callable[[Arrays, Arrays, Batch], Arrays]:
        def add(total: Arrays, arrays: Arrays, batch: Batch) -> Arrays:
            def loss(chosen: Arrays) -> Float[Array, ""]:
                return self._loss(self._skeleton.fill(arrays | chosen), self._execution, batch)

            gradients = jax.grad(loss)({name: arrays[name] for name in total})
            return jax.tree.map(jnp.add, total, gradients)

        return jax.jit(add, donate_argnums=0)

    @functools.cached_property
    def _outputs(self) -> Callable[[Arrays, Batch], Arrays]:
        def outputs(arrays: Arrays, batch: Batch) -> Arrays:
            model, seen = self._skeleton.fill(arrays), dict[str, Array]()
            for name, layer in _layers(model):
                if name in self._names:
                    layer._note_output = functools.partial(seen.__setitem__, name)
                    intercept(layer, _noted)
            self._loss(model, self._execution.unrolled(), batch)
            rows, time = batch.mask.shape
            last = time - 1 - jnp.argmax(batch.mask[:, ::-1] > 0, axis=1)  # Padding follows it.
            position = self._settings.dynamics_position
            at = jnp.clip(position + (position < 0) * (last + 1), 0, last)
            by_token = {name: x.reshape(rows, time, -1) for name, x in seen.items()}
            return {n: x[jnp.arange(rows), at].astype(jnp.float32) for n, x in by_token.items()}

        return jax.jit(outputs, out_shardings=self._whole)

    @staticmethod
    def _loss(model: nnx.Module, execution: Execution, batch: Batch) -> Float[Array, ""]:
        model.eval()
        with execution.as_default():
            bound = set_context(model, Context(execution, segments=batch.segments))
            return summed_loss(bound, batch.tokens, batch.targets, batch.mask)  # type: ignore[arg-type]

    def _as_picos(self, arrays: Mapping[str, Any]) -> Tensors:
        """On the host, and with the rows of queries and keys in Pico's pairing."""
        tensors = {}
        for name, array in arrays.items():
            if isinstance(array, jax.Array):
                array = jax.jit(jnp.copy, out_shardings=self._whole)(array)
            array = np.asarray(array, np.float32)
            if self._config and ROTATED.fullmatch(name):
                array = array[paired_rows(len(array), self._config, to_halves=False)]
            tensors[self._names[name]] = array
        return tensors


def _layers(module: nnx.Module) -> list[tuple[str, Any]]:
    parts = nnx.iter_modules(module)
    return [(".".join(map(str, at)), x) for at, x in parts if isinstance(x, Linear | RMSNorm)]


def _noted(call: Callable[..., Array], layer: Any, x: Array) -> Array:
    layer._note_output(y := call(layer, x))
    return y
