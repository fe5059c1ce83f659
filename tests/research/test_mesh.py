import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax._checkpoint.dynamics_files import read_dynamics
from minillm_jax._io.paths import locate
from tests.data.words import save_byte_tokenizer
from tests.research.on_eight_devices import METHODS, branch, run
from tests.research.tasks import write_tasks
from tests.support import config, error, finish, metrics, sharp_model, start, write_lines


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_works_on_a_mesh_and_resumes_bit_for_bit(method, corpus):
    save_byte_tokenizer()
    shape = config(vocab_size=259 if method == "lora" else 300, n_experts=4 * (method == "experts"))
    write_tasks()
    bridge.save(sharp_model(shape), "base", "jax", tokenizer="bytes")
    rows = [{"prompt": f"{n} is", "chosen": " a number", "rejected": f" {n}?"} for n in range(30)]
    write_lines("pairs.jsonl", rows)
    finish(start(method, devices=8, module="tests.research.on_eight_devices"), seconds=600)
    checkpoints = (Path(x, "checkpoints/4/checkpoint.json") for x in ("split", "stopped"))
    whole, resumed = (json.loads(file.read_text()) for file in checkpoints)
    assert whole == resumed and metrics("split") == metrics("stopped")

    run("alone", method)
    for field in ("loss", "val_loss"):
        np.testing.assert_allclose(metrics("split", field), metrics("alone", field), rtol=1e-3)
    if method == "experts":
        branch("alone", "alone branch")
        for field in ("loss", "balance_loss", "grad_norm", "eval/choice/acc"):
            found, expected = (metrics(f"{x} branch", field) for x in ("split", "alone"))
            np.testing.assert_allclose(found, expected, rtol=1e-3)
        assert len(found) == 2
    if "learning_dynamics" in METHODS[method]:
        found, expected = (read_dynamics(locate(x), 0) for x in ("split", "alone"))
        assert len(expected) == 5
        assert max(error(found[x][n], y[n]) for x, y in expected.items() for n in y) < 1e-5
    if "sample_prompts" in METHODS[method]:
        assert len({Path(x, "samples.jsonl").read_text() for x in ("split", "stopped")}) == 1
