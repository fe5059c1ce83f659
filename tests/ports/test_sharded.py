"""Ports on a mesh. The checks run in a process that has four devices."""

import jax
import numpy as np
import pytest
from flax import nnx

import bridge
from tests.ports import fused
from tests.ports.test_blame import X
from tests.ports.test_faults import code_at
from tests.ports.test_mapping_file import FROZEN
from tests.ports.test_match import SMALL, assert_same_params
from tests.pytorch import torch, twin
from tests.support import finish, start

nn = torch.nn


@pytest.mark.slow
def test_on_four_devices():
    finish(start("", devices=4, module=__name__))


def in_shard_map(explicit):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices()[:4])
    layers = (
        nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 12, bias=False)) for _ in range(2)
    )
    module, x = nn.Sequential(*layers), X.astype(np.float32)
    specs = {
        "up": jax.P(None, None, "model"),
        "b": jax.P(None, "model"),
        "down": jax.P(None, "model"),
    }

    def port(approximate):
        def layer(x, w):
            hidden = jax.nn.gelu(x @ w["up"] + w["b"], approximate)
            return jax.lax.psum(hidden @ w["down"], "model"), None

        @jax.shard_map(mesh=mesh, in_specs=(specs, jax.P("data")), out_specs=jax.P("data"))
        def layers(p, x):
            return jax.lax.scan(layer, x, p)[0]

        return jax.jit(lambda p, x: layers(p, jax.reshard(x, jax.P("data")) if explicit else x))

    shapes = {"up": (2, 12, 20), "b": (2, 20), "down": (2, 20, 12)}
    with jax.set_mesh(mesh):
        params = {k: jax.device_put(np.zeros(shape, "f"), specs[k]) for k, shape in shapes.items()}
        loaded = bridge.match(port(False), module, x, params=params).to_jax(module)
        report = bridge.parity(port(True), module, x, params=loaded)
    np.testing.assert_array_equal(np.asarray(loaded["down"])[1], module[1][2].weight.detach().T)
    assert loaded["up"].sharding.spec == specs["up"]
    assert report.first_divergence == "0.1" and "gelu" in code_at(report.jax_source)
    assert "tanh GELU" in report.cause


def into_shardings(spec):
    module, mapping = twin("pico", SMALL), bridge.load_mapping(FROZEN / "mapping.toml")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    expected, sharding = fused.params_of(module, SMALL), jax.NamedSharding(mesh, spec)
    stack = expected["stack"]
    shapes = {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for k, x in stack.items()
    }
    for into in (shapes, jax.device_put(stack, sharding)):
        loaded = mapping.to_jax(module, expected | {"stack": into})
        assert_same_params(loaded, expected)
        assert all(x.sharding == sharding for x in loaded["stack"].values())


def into_an_abstract_module():
    def make():
        split = {"out_sharding": jax.P(None, "model")}
        return nnx.Linear(12, 20, kernel_metadata=split, rngs=nnx.Rngs(0))

    module = nn.Linear(12, 20)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,))):
        loaded = bridge.match(nnx.eval_shape(make), module, X).to_jax(module.state_dict())
    assert loaded.kernel[...].addressable_shards[0].data.shape == (12, 5)


if __name__ == "__main__":
    in_shard_map(explicit=False)
    in_shard_map(explicit=True)
    into_an_abstract_module()
    for spec in (jax.P("a"), jax.P("b", "a"), jax.P(None, "b"), jax.P()):
        into_shardings(spec)
