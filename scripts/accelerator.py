"""Whether this machine's GPU or TPU computes the right thing, and how fast it trains."""

import sys
from pathlib import Path

import numpy as np

from scripts.benchmarks import training
from scripts.benchmarks.machine import machine
from scripts.benchmarks.race import alone, table

GOLDEN = Path(__file__).parents[1] / "tests/golden"

Check = tuple[str, float, float]
"""What was compared, the relative L2 error, and its limit."""


def checks() -> list[Check]:
    import jax
    import jax.numpy as jnp
    from safetensors.numpy import load_file

    import bridge
    from minillm_jax import ModelConfig
    from minillm_jax._model.attention import attention, plain_attention
    from minillm_jax._model.dropout import Dropout
    from minillm_jax._model.execution import Execution
    from minillm_jax._model.kernels import choose_kernel
    from minillm_jax._model.visibility import Visibility

    def error(found: jax.Array, expected: jax.Array | np.ndarray) -> float:
        difference = np.asarray(found, np.float64) - expected
        return float(np.linalg.norm(difference) / np.linalg.norm(expected))

    found = []
    for layout in ("minillm", "pico"):
        recorded = load_file(GOLDEN / f"{layout}.expected.safetensors")
        logits = bridge.load(GOLDEN / layout)(recorded["tokens"])
        found.append(
            (f"float32 logits against {layout}'s", error(logits, recorded["logits"]), 1e-5)
        )

    kernel, _ = choose_kernel(jax.devices()[0], ModelConfig.preset("minillm-124m"), "mixed")
    q, k, v, d_out = (
        jax.random.normal(jax.random.key(index), (2, 1024, heads, 64), jnp.bfloat16)
        for index, heads in enumerate((6, 2, 2, 6))
    )

    def fused(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return attention(
            q, k, v, Visibility(), Dropout(), Execution("mixed", kernel, shortcuts=True)
        )

    def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        visible = jnp.tri(1024, dtype=bool)[None]
        return plain_attention(
            q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible, Dropout(), Execution()
        )

    ours, backward = jax.vjp(jax.jit(fused), q, k, v)
    exact, exact_backward = jax.vjp(jax.jit(plain), *(x.astype(jnp.float32) for x in (q, k, v)))
    pairs = zip(
        (ours, *backward(d_out)), (exact, *exact_backward(d_out.astype(jnp.float32))), strict=True
    )
    for what, pair in zip(
        ("output", "q's gradient", "k's gradient", "v's gradient"), pairs, strict=True
    ):
        found.append((f"{kernel} attention in bfloat16 against plain: {what}", error(*pair), 2e-2))
    return found


def main() -> None:
    print(machine())
    found = alone(checks)
    rows = [
        [what, f"{x:.1e}", f"{most:.0e}", "ok" if x <= most else "FAILS"] for what, x, most in found
    ]
    table("Checks", ["", "relative L2", "limit", ""], rows)
    if not all(x <= most for _, x, most in found):
        sys.exit(1)
    if machine().platform == "cpu":
        print("\nJAX sees no GPU or TPU (install the cuda or tpu extra), so a small model runs.")
        work = training.Work("demo", 16, 128, "float32", steps=6)
    else:
        work = training.Work("minillm-124m", 32 * machine().devices, 1024, "mixed", steps=30)
    training.compare(work, None, rounds=3)


if __name__ == "__main__":
    main()
