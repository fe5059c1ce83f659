"""Whether the device at hand computes the right thing. Each check runs in a process of its own."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from safetensors.numpy import load_file
from scipy.special import log_softmax

import bridge
from minillm_jax import ModelConfig, generate, score, train
from minillm_jax._base.errors import cause_of, log
from minillm_jax._base.hardware import lacks_bfloat16
from minillm_jax._base.types import Precision
from minillm_jax._io.paths import locate
from minillm_jax._ops.accuracy import function_error
from minillm_jax._ops.execution import Execution, Tuning
from minillm_jax._ops.fused import Use
from minillm_jax._train.devices.choose_kernel import FUSED
from minillm_jax._train.devices.kernel_check import Finding, check_kernel
from minillm_jax._train.logs.metrics import read_metrics
from minillm_jax._train.setup.compiler_options import FOR_CUDNN_DROPOUT

GOLDEN = Path(__file__).parents[2] / "tests/golden"
SMALL: dict[str, Any] = {"preset": "demo", "n_layers": 2, "context_len": 256, "eval_every": 6}
SMALL |= {"warmup_steps": 0, "schedule_steps": 6}
LIMITS = {"loss": 2e-3, "grad_norm": 3e-2, "val_loss": 2e-3}
"""For mixed precision against float32."""


def parity() -> Iterator[Finding]:
    """With what the PyTorch originals gave on a CPU."""
    limit = max(1e-5, 40 * function_error())
    for layout in ("minillm", "pico"):
        recorded = load_file(GOLDEN / f"{layout}.expected.safetensors")
        logits = bridge.load(GOLDEN / layout)(recorded["tokens"])
        what = f"float32 logits against {layout}'s, relative L2"
        yield Finding(what, _error(logits, recorded["logits"]), limit)


def kernel() -> Iterator[Finding]:
    """`train`'s own check, for each kind of mask. A CPU interprets the kernel of a TPU."""
    device = jax.devices()[0]
    name, on_cpu = FUSED.get(device.platform, "splash"), device.platform == "cpu"
    if lacks_bfloat16(device) and not on_cpu:
        return  # It has no fused kernel.
    plain = Use(256 if on_cpu else 1024, 6, 2, 64)
    uses = {"causal": plain, "packed, with a window": plain._replace(packed=True, window=100)}
    if not on_cpu:
        uses["packed"] = plain._replace(packed=True)
        uses["heads of 128, an odd length and a window"] = Use(1001, 4, 4, 128, window=300)
    if name == "cudnn":
        uses["dropout"] = plain._replace(dropout=0.1)
        uses["dropout, with a window"] = plain._replace(dropout=0.1, window=100)
    run = Execution("mixed", name, tuning=Tuning(dropout_seed=0))
    for label, use in uses.items():
        try:
            found = check_kernel(run, use, FOR_CUDNN_DROPOUT if use.dropout else {})
        except Exception as error:
            found = [Finding(f"did not run ({cause_of(error)[:200]})", np.inf)]
        yield from (x._replace(what=f"{name}, {label}: {x.what}") for x in found)


def runs() -> Iterator[Finding]:
    """A run that is stopped and resumed against an undisturbed one, and against float32."""
    settings: dict[str, Any] = SMALL | {"batch_size": 2 * jax.device_count(), "deterministic": True}
    log.addFilter(lambda notice: not notice.getMessage().startswith("Extending the run"))
    vocabulary = ModelConfig.preset("demo").vocab_size
    ids = np.random.default_rng(0).zipf(1.3, 100_000) % vocabulary
    with tempfile.TemporaryDirectory() as folder:
        for split, part in (("train", ids[:-10_000]), ("val", ids[-10_000:])):
            part.astype(np.uint16).tofile(f"{folder}/{split}.bin")

        def run(out: str, steps: int, precision: str) -> tuple[np.ndarray, dict[str, Any]]:
            own: dict[str, Any] = {"out": f"{folder}/{out}", "steps": steps, "precision": precision}
            model = train(data=folder, **settings | own)
            weights = np.concatenate([np.ravel(x) for x in model.weights().values()])
            return weights, _curves(f"{folder}/{out}")

        whole, mixed = run("whole", 6, "mixed")
        run("resumed", 3, "mixed")
        resumed, _ = run("resumed", 6, "mixed")
        yield Finding("weights that differ after a resume", int((whole != resumed).sum()), 0)
        _, wide = run("wide", 6, "float32")
    for x, limit in LIMITS.items():
        yield Finding(f"{x} of 6 steps, mixed against float32", _error(mixed[x], wide[x]), limit)


def features() -> Iterator[Finding]:
    """Packed rows with each way of laying a step out, against the plainest way in float32."""
    random, rows = np.random.default_rng(0), 2 * jax.device_count()
    ids = random.zipf(1.3, (rows, 257)) % ModelConfig.preset("demo").vocab_size
    segments = np.cumsum(random.random((rows, 256)) < 0.03, axis=1)
    batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:], "segments": segments}

    def run(**settings: Any) -> tuple[dict[str, Any], str]:
        usual: dict[str, Any] = SMALL | {"steps": 3, "eval_every": 0, "precision": "mixed"}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("minillm_jax._train.announce.announce_placement") as said,
        ):
            train(batches=lambda _: batch, out=folder, **usual | settings)
            return _curves(folder), said.call_args.args[1].execution.kernel

    wide, _ = run(precision="float32", attention="xla", remat="none", scan_layers=False)
    ways: dict[str, dict[str, Any]] = {
        "packed": {"remat": "none", "scan_layers": False},
        "packed, remat minimal, in microbatches": {"remat": "minimal", "microbatch_size": 1},
        "packed, remat full, scanned": {"remat": "full", "scan_layers": True},
    }
    curves = {}
    for name, settings in ways.items():
        found, attention = curves[name] = run(**settings)
        for x in ("loss", "grad_norm"):
            what = f"{name} ({attention}): {x} against float32"
            yield Finding(what, _error(found[x], wide[x]), LIMITS[x])
    # Another kernel draws other masks, so dropout can only be seen to act, and to do no harm.
    dropped, attention = run(dropout=0.1, **ways["packed"])
    what = f"packed, dropout ({attention})"
    yield Finding(f"{what}: loss against none", _error(dropped["loss"], wide["loss"]), 0.02)
    effect = _error(dropped["grad_norm"], curves["packed"][0]["grad_norm"])
    yield Finding(f"{what}: 0.1% over its effect on grad_norm", 1e-3 / max(effect, 1e-9), 1)


def inference() -> Iterator[Finding]:
    """Scores against Pico's recorded logits, and sampling with a cache against a whole pass."""
    recorded = load_file(GOLDEN / "pico.expected.safetensors")
    model, row = bridge.load(GOLDEN / "pico"), recorded["tokens"][0]
    expected = log_softmax(recorded["logits"][0], axis=-1)[np.arange(len(row) - 1), row[1:]]
    found = score(model, row).log_probs
    limit = max(1e-5, 40 * function_error())
    yield Finding("scores against pico's, relative L2", _error(found, expected), limit)
    prompts, count = [row[:3], row[3:10]], min(21, model.config.context_len - 7)
    allowed: dict[Precision, float] = {"float32": 1e-3, "mixed": 0.25}
    for precision, most in allowed.items():
        new, _ = generate(model, prompts, count, top_k=1, precision=precision)
        gaps = []
        for prompt, tokens in zip(prompts, new, strict=True):
            logits = np.asarray(model(np.concatenate([prompt, tokens[:-1]])[None]))[0, -count:]
            gaps += [*(logits.max(-1) - logits[np.arange(count), tokens]) / logits.std(-1)]
        what = f"greedy tokens in {precision}: below the likeliest, in the logits' deviations"
        yield Finding(what, float(np.max(gaps)), most)


def _curves(run: str) -> dict[str, list[float]]:
    rows = read_metrics(locate(run))
    return {name: [row[name] for row in rows if name in row] for name in LIMITS}


def _error(found: Any, expected: Any) -> float:
    return float(
        np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
    )
