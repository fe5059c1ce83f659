import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax._checkpoint.dynamics_files import read_dynamics
from minillm_jax._io.paths import locate
from tests.data.words import save_byte_tokenizer
from tests.research.on_eight_devices import METHODS, run
from tests.support import config, error, finish, metrics, sharp_model, start, write_lines


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_works_on_a_mesh_and_resumes_bit_for_bit(method, corpus):
    save_byte_tokenizer()
    bridge.save(sharp_model(config(vocab_size=300)), "base", "jax", tokenizer="bytes")
    rows = [{"prompt": f"{n} is", "chosen": " a number", "rejected": f" {n}?"} for n in range(30)]
    write_lines("pairs.jsonl", rows)
    finish(start(method, devices=8, module="tests.research.on_eight_devices"), seconds=600)
    checkpoints = (Path(x, "checkpoints/4/checkpoint.json") for x in ("split", "stopped"))
    whole, resumed = (json.loads(file.read_text()) for file in checkpoints)
    assert whole == resumed and metrics("split") == metrics("stopped")

    run("alone", method)
    for field in ("loss", "val_loss"):
        np.testing.assert_allclose(metrics("split", field), metrics("alone", field), rtol=1e-3)
    if "learning_dynamics" in METHODS[method]:
        found, expected = (read_dynamics(locate(x), 0) for x in ("split", "alone"))
        assert len(expected) == 5
        assert max(error(found[x][n], y[n]) for x, y in expected.items() for n in y) < 1e-5
    if "sample_prompts" in METHODS[method]:
        assert len({Path(x, "samples.jsonl").read_text() for x in ("split", "stopped")}) == 1
