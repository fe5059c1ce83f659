import json
import re
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import InputError
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.mesh import choose_mesh
from tests.support import TINY, config, error, finish, metrics, start
from tests.train.on_eight_devices import CASES


@pytest.mark.slow
def test_every_kind_of_mesh_gives_the_single_device_loss_and_gradients():
    finish(start("", devices=8, module="tests.train.on_eight_devices"))
    results = json.loads(Path("results.json").read_text())
    for name, (axes, *_) in CASES.items():
        assert results[name]["error"] < 1e-5, name
        assert results[name]["parts"] == 8 // MeshShape.parse(axes).data, name


@pytest.mark.slow
def test_a_run_moves_between_meshes_and_to_one_device(corpus, minillm):
    line = f"train --data corpus.txt {TINY} --schedule-steps 9"
    assert "mesh data=8" in finish(start(f"{line} --out run --steps 3", devices=8))
    other = "--mesh fsdp=4,tensor=2 --scan-layers --remat full"
    finish(start(f"{line} --out run --steps 6 {other}", devices=8))
    minillm(f"{line} --out run --steps 9")
    minillm(f"{line} --out alone --steps 9")
    np.testing.assert_allclose(metrics("run"), metrics("alone"), atol=1e-5)
    assert error(bridge.load("run").embed[...], bridge.load("alone").embed[...]) < 1e-5


@pytest.mark.parametrize(
    ("asked", "batch_size", "cause"),
    [
        ("data=4", 8, "needs 4 devices"),
        ("data=8", 4, "the batch of 4"),
        ("tensor=8", 8, "the 6 heads"),
        (None, 3, "the batch of 3"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused_with_one_that_would(asked, batch_size, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        choose_mesh(asked, 8, config(), batch_size, fsdp=1)
    mesh, larger = re.search(
        r"--mesh (\S+)(?: with --batch-size (\d+))?", str(refusal.value)
    ).groups()
    assert str(choose_mesh(mesh, 8, config(), int(larger or batch_size), fsdp=1)) == mesh


@pytest.mark.slow
def test_a_foreign_module_is_split_preempted_and_resumed_on_any_mesh():
    finish(start("", devices=8, module="tests.train.foreign_on_eight_devices"))
    results = json.loads(Path("results.json").read_text())
    assert results["stopped at"] == 2 and results["same bits"]
    assert results["parts"] == {"embed.embedding": 4, "places": 4, "head.kernel": 4}
    np.testing.assert_allclose(metrics("split"), metrics("whole"), rtol=1e-5)


@pytest.mark.slow
def test_the_callers_code_gives_the_same_where_each_replica_sums_its_own_gradients():
    finish(start("", devices=8, module="tests.train.replicas_on_eight_devices"))
    results, once = json.loads(Path("results.json").read_text()), 4 * 97 * 16
    for name in ("nan_where_empty", "of_pairs"):
        worst, sent = results[name]
        assert worst < 1e-5 and once <= sent < 1.1 * once, name
    leaves_the_same_keys, sent, shares_kept = results["dropout"]
    assert leaves_the_same_keys and sent < 1.1 * once and len(shares_kept) > 2
    assert results["batch norm"] < 1e-5 and results["rows"] == 32
    assert results["memory"] < 1.5  # FSDP's parts stay parts.
