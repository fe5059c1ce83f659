"""Small models and comparisons that need no PyTorch."""

import atexit
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from minillm_jax import Decoder, ModelConfig
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._io.paths import locate
from minillm_jax._model.sizes import weight_shapes

ROOT = Path(__file__).parents[1]
TEXT = "\n".join(topics[name] for name in sorted(topics))[:40_000]
TINY = (
    "--vocab-size 300 --context-len 32 --d-model 32 --n-layers 2 --n-heads 4 --ffn-dim 64 "
    "--batch-size 8"
)


def config(**changes):
    """6 heads of 8 on 2 KV heads: smaller ones hide faults in RoPE's reordering."""
    usual = {"vocab_size": 97, "context_len": 300, "d_model": 48, "n_layers": 2, "n_heads": 6}
    return ModelConfig(**usual | {"n_kv_heads": 2, "ffn_dim": 64} | changes)


def sharp_model(shape=None, seed=0):
    """Random norms, and weights large enough for attention to be sharp."""
    shape, random = shape or config(), np.random.default_rng(seed)

    def draw(size):
        noise = random.standard_normal(size, np.float32)
        return 1 + 0.3 * noise if len(size) == 1 else noise * size[-1] ** -0.5

    return Decoder(shape, weights={name: draw(size) for name, size in weight_shapes(shape).items()})


def random_tokens(batch, time, vocab=97, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=(batch, time), dtype=np.int32)


def error(found, expected):
    """Relative L2. It is never NaN, which Python's `max` would pass over."""
    found, expected = (
        np.asarray(x.detach().float() if hasattr(x, "detach") else x).astype(np.float64)
        for x in (found, expected)
    )
    assert found.shape == expected.shape
    distance = np.linalg.norm(found - expected)
    assert not np.isnan(distance)
    return distance and distance / np.linalg.norm(expected)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        one, other = np.asarray(found[name]), np.asarray(expected[name])
        assert (one.dtype, one.shape) == (other.dtype, other.shape), name
        assert one.tobytes() == other.tobytes(), name


def stored_state(run):
    """The weights and both moments of a run's newest checkpoint."""
    snapshot = RunFolder(locate(run)).snapshot()
    groups = {"weights": snapshot.weights, "mu": snapshot.optimizer.mu, "nu": snapshot.optimizer.nu}
    return {(kind, name): x.read() for kind, group in groups.items() for name, x in group.items()}


def metrics(run, field="loss"):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [row[field] for row in rows if field in row]


def write_lines(path, rows):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    Path(path).write_text(lines, encoding="utf-8")
    return str(path)


def start(line, devices=1, module="minillm_jax", **options):
    """In a process of its own, whose output is read with `finish`."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *line.split()],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    atexit.register(process.kill)  # In case its test fails before `finish`.
    return process


def finish(process, code=0, seconds=240):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.kill()
    assert code is None or process.returncode == code, output
    return output
