"""Whether the device at hand computes the right thing. Each check runs in a process of its own."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import load_file

import bridge
from minillm_jax import ModelConfig, train
from minillm_jax._base.errors import cause_of, log
from minillm_jax._base.hardware import lacks_bfloat16
from minillm_jax._io.paths import locate
from minillm_jax._ops.accuracy import function_error
from minillm_jax._ops.execution import Execution, Tuning
from minillm_jax._ops.fused import Use
from minillm_jax._train.devices.choose_kernel import FUSED
from minillm_jax._train.devices.kernel_check import Finding, check_kernel
from minillm_jax._train.logs.metrics import read_metrics
from minillm_jax._train.setup.compiler_options import FOR_CUDNN_DROPOUT

GOLDEN = Path(__file__).parents[2] / "tests/golden"
SMALL: dict[str, Any] = {"preset": "demo", "n_layers": 2, "context_len": 256, "eval_every": 0}
SMALL |= {"warmup_steps": 0, "schedule_steps": 6}


def parity() -> list[Finding]:
    """With what the PyTorch originals gave on a CPU."""
    findings, limit = [], max(1e-5, 40 * function_error())
    for layout in ("minillm", "pico"):
        recorded = load_file(GOLDEN / f"{layout}.expected.safetensors")
        logits = bridge.load(GOLDEN / layout)(recorded["tokens"])
        what = f"float32 logits against {layout}'s, relative L2"
        findings.append(Finding(what, _error(logits, recorded["logits"]), limit))
    return findings


def kernel() -> list[Finding]:
    """`train`'s own check, for each kind of mask. A CPU interprets the kernel of a TPU."""
    device = jax.devices()[0]
    name, on_cpu = FUSED.get(device.platform, "splash"), device.platform == "cpu"
    if lacks_bfloat16(device) and not on_cpu:
        return []  # It has no fused kernel.
    plain = Use(256 if on_cpu else 1024, 6, 2, 64)
    uses = {"causal": plain, "packed, with a window": plain._replace(packed=True, window=100)}
    if not on_cpu:
        uses["packed"] = plain._replace(packed=True)
        uses["heads of 128, an odd length and a window"] = Use(1001, 4, 4, 128, window=300)
    if name == "cudnn":
        uses["dropout"] = plain._replace(dropout=0.1)
    run, findings = Execution("mixed", name, tuning=Tuning(dropout_seed=0)), []
    for label, use in uses.items():
        try:
            found = check_kernel(run, use, FOR_CUDNN_DROPOUT if use.dropout else {})
        except Exception as error:
            found = [Finding(f"did not run ({cause_of(error)[:200]})", np.inf)]
        findings += [x._replace(what=f"{name}, {label}: {x.what}") for x in found]
    return findings


def runs() -> list[Finding]:
    """A run that is stopped and resumed against an undisturbed one, and against float32."""
    settings: dict[str, Any] = SMALL | {"batch_size": 2 * jax.device_count(), "deterministic": True}
    log.addFilter(lambda notice: not notice.getMessage().startswith("Extending the run"))
    vocabulary = ModelConfig.preset("demo").vocab_size
    ids = np.random.default_rng(0).zipf(1.3, 100_000) % vocabulary
    with tempfile.TemporaryDirectory() as folder:
        ids.astype(np.uint16).tofile(f"{folder}/train.bin")

        def run(out: str, steps: int, precision: str) -> tuple[np.ndarray, dict[str, Any]]:
            own: dict[str, Any] = {"out": f"{folder}/{out}", "steps": steps, "precision": precision}
            model = train(data=f"{folder}/train.bin", **settings | own)
            weights = np.concatenate([np.ravel(x) for x in model.weights().values()])
            rows = read_metrics(locate(f"{folder}/{out}"))
            return weights, {name: [row[name] for row in rows] for name in ("loss", "grad_norm")}

        whole, mixed = run("whole", 6, "mixed")
        run("resumed", 3, "mixed")
        resumed, _ = run("resumed", 6, "mixed")
        _, wide = run("wide", 6, "float32")
    return [
        Finding("weights that differ after a resume", int((whole != resumed).sum()), 0),
        *(
            Finding(f"{x} of 6 steps, mixed against float32", _error(mixed[x], wide[x]), limit)
            for x, limit in (("loss", 2e-3), ("grad_norm", 3e-2))
        ),
    ]


def _error(found: Any, expected: Any) -> float:
    return float(
        np.linalg.norm(np.asarray(found, np.float64) - expected) / np.linalg.norm(expected)
    )
