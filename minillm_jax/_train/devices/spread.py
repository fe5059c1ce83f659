"""Loads a model for sampling: on one device if it fits there, and otherwise split over all."""

from typing import Any

import jax
from flax import nnx

from minillm_jax._checkpoint.sidecars import with_sidecars
from minillm_jax._checkpoint.snapshot import AnySnapshot
from minillm_jax._model.skeleton import Skeleton
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.mesh import make_mesh, possible_meshes
from minillm_jax._train.devices.placement import least_memory
from minillm_jax._train.state import blank_arrays

WEIGHTS_SHARE = 0.75  # Of a device's memory. The rest is for the KV cache.


def loaded_to_fit(
    snapshot: AnySnapshot, module: nnx.Module | None, where: object, on_each: bool = False
) -> Any:
    """With `on_each`, a model that fits is copied to every device, for work that can be shared."""
    devices, size = jax.devices(), sum(array.nbytes for array in snapshot.arrays.values())
    fits = len(devices) == 1 or size <= WEIGHTS_SHARE * least_memory()
    if fits and not (on_each and devices[1:]):
        return snapshot.to_model(module, where)
    # With split tensors only activations travel, and for a few tokens those are small.
    shapes = possible_meshes(len(devices), snapshot.config, batch_size=len(devices))
    shape = max(shapes, key=lambda x: (-x.data, x.tensor), default=MeshShape(fsdp=len(devices)))
    shape = MeshShape(data=len(devices)) if fits else shape
    skeleton = Skeleton.of(snapshot.module_for(module, where))
    blanks = blank_arrays(skeleton.slots, make_mesh(shape, devices))
    arrays = {name: x.to_devices(blanks[name].sharding) for name, x in snapshot.arrays.items()}
    return with_sidecars(skeleton.fill(arrays), snapshot.sidecars)
