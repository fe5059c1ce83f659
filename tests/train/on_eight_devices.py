"""Run by test_sharding.py, since the number of devices is fixed when JAX starts."""

import json
from pathlib import Path

import jax
import numpy as np

from minillm_jax._data.batches.batch import Batch, on_devices
from minillm_jax._model.skeleton import Skeleton
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.mesh import make_mesh
from minillm_jax._train.gradients import loss_and_gradients
from minillm_jax._train.objective import Objective
from minillm_jax._train.state import TrainState, blank_arrays
from tests.ops.test_attention import Float32
from tests.support import config, error, random_tokens, sharp_model

CASES = {
    "data": ("data=8", {}, 1),
    "fsdp": ("fsdp=8", {}, 2),
    "tensor": ("tensor=8", {}, 1),
    "all three": ("data=2,fsdp=2,tensor=2", {}, 2),
    "scanned, minimal": ("data=2,fsdp=4", {"scan": True, "remat": "minimal"}, 1),
    "scanned, full": ("fsdp=4,tensor=2", {"scan": True, "remat": "full"}, 2),
    "unscanned, full": ("data=4,tensor=2", {"remat": "full"}, 1),
    "splash": ("data=2,fsdp=2,tensor=2", {"kernel": "splash", "scan": True, "remat": "minimal"}, 1),
}
CASES |= {
    f"{name}, summed locally": (axes, options | {"sums_locally": True}, 2)
    for name, (axes, options, _) in CASES.items()
    if "data" in axes
}


def main():
    shape = config(vocab_size=96, d_model=64, n_heads=16, n_kv_heads=8, head_dim=8)
    model, ids, key = sharp_model(shape), random_tokens(16, 25, 96), jax.random.key(0)
    mask = np.random.default_rng(0).random((16, 24), np.float32)
    batch = Batch(ids[:, :-1], ids[:, 1:], mask, np.sort(ids[:, 1:] % 3))
    skeleton = Skeleton.of(model)

    def compute(run, weights, batch):
        step = jax.jit(loss_and_gradients, static_argnums=0)
        return step(Objective(skeleton, run), TrainState(weights, {}, {}), batch, key)

    expected = compute(Execution(), model.weights(), batch)
    results = {}
    for name, (axes, options, microbatches) in CASES.items():
        mesh = make_mesh(MeshShape.parse(axes), jax.devices())
        blanks = blank_arrays(skeleton.slots, mesh)
        placed = jax.device_put(model.weights(), {n: one.sharding for n, one in blanks.items()})
        rows = on_devices(lambda _, rows: jax.tree.map(lambda x: x[rows], batch), 0, 16, mesh)
        run = Float32("mixed", mesh=mesh, custom_vjp=True, microbatches=microbatches, **options)
        found = compute(run, placed, rows)
        gate = placed["layers.0.ffn.gate"]
        results[name] = {
            "error": max(jax.tree.leaves(jax.tree.map(error, found, expected))),
            "parts": gate.size // gate.addressable_shards[0].data.size,
        }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
