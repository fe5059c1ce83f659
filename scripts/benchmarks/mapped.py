"""The memory that a mapping takes to convert two billion parameters from safetensors."""

import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks.commands import minillm, write_model
from scripts.benchmarks.race import alone, table

LAYERS, VOCAB, WIDTH, HIDDEN = 24, 49152, 2048, 10240
STACKED = {
    "q": (
        "self_attn.q_proj",
        (WIDTH, 16, 128),
        'rope = "to_pairs", rotated = [0], axes = [1, 2, 0]',
    ),
    "k": (
        "self_attn.k_proj",
        (WIDTH, 8, 128),
        'rope = "to_pairs", rotated = [0], axes = [1, 2, 0]',
    ),
    "v": ("self_attn.v_proj", (WIDTH, 8, 128), "axes = [1, 2, 0]"),
    "o": ("self_attn.o_proj", (16, 128, WIDTH), "axes = [2, 0, 1]"),
    "gate": ("mlp.gate_proj", (WIDTH, HIDDEN), "axes = [1, 0]"),
    "up": ("mlp.up_proj", (WIDTH, HIDDEN), "axes = [1, 0]"),
    "down": ("mlp.down_proj", (HIDDEN, WIDTH), "axes = [1, 0]"),
    "first": ("input_layernorm", (WIDTH,), "offset = -1"),
    "second": ("post_attention_layernorm", (WIDTH,), "offset = -1"),
}
SINGLE = {
    "table": ("model.embed_tokens", (VOCAB, WIDTH), "axes = [0, 1]"),
    "last": ("model.norm", (WIDTH,), "offset = -1"),
    "head": ("lm_head", (WIDTH, VOCAB), "axes = [1, 0]"),
}


def port() -> tuple[Any, dict[str, Any]]:
    """Only its weights matter here: stacked, transposed, and with RoPE's rows in pairs."""
    import jax.numpy as jnp

    shapes = {name: (LAYERS, *shape) for name, (_, shape, _) in STACKED.items()}
    shapes |= {name: shape for name, (_, shape, _) in SINGLE.items()}
    return None, {name: jnp.zeros(shape, jnp.bfloat16) for name, shape in shapes.items()}


def _mapping() -> str:
    rules = [
        (f"{x}[{{i}}]", f"model.layers.{{i}}.{name}", how) for x, (name, _, how) in STACKED.items()
    ]
    rules += [(x, name, how) for x, (name, _, how) in SINGLE.items()]
    lines = (f'"{x}" = {{ torch = "{name}.weight", {how} }}' for x, name, how in rules)
    return "\n".join(["format_version = 2", "sizes = { head_dim = 128 }", "[weights]", *lines])


def _to_jax(folder: str, devices: int) -> tuple[float, int, int]:
    """Seconds, the bytes of the arrays, and the peak above what the process held before."""
    import jax
    import numpy as np

    jax.config.update("jax_num_cpu_devices", devices)
    import bridge

    mapping, mesh = (
        bridge.load_mapping(f"{folder}/mapping.toml"),
        jax.sharding.Mesh(np.array(jax.devices()), "x"),
    )
    into = {
        name: x.update(sharding=jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "x")))
        for name, x in jax.eval_shape(lambda: port()[1]).items()
    }
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    start = time.perf_counter()
    loaded = jax.block_until_ready(mapping.to_jax(f"{folder}/source", into))
    seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return seconds, sum(x.nbytes for x in loaded.values()), peak - before


def compare() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        parameters = alone(write_model, f"{folder}/source", LAYERS)
        Path(folder, "mapping.toml").write_text(_mapping())
        for devices in (1, 4):
            seconds, own, peak = alone(_to_jax, folder, devices)
            cells = f"{own / 1e9:.2f} GB", f"{(peak - own) / 1e9:.2f} GB", f"{seconds:.0f} s"
            rows.append([f"`to_jax`, {devices} CPU device{'s' * (devices > 1)}", *cells])
        idle = minillm("inspect", f"{folder}/source").peak_bytes
        flags = "--to", "jax", "--mapping", f"{folder}/mapping.toml", "--module", f"{__file__}:port"
        cost = minillm("convert", f"{folder}/source", f"{folder}/port.safetensors", *flags)
        cells = "none", f"{(cost.peak_bytes - idle) / 1e9:.2f} GB", f"{cost.seconds:.0f} s"
        rows.append(["`minillm convert --mapping`", *cells])
    title = (
        f"{parameters / 1e9:.2f} billion parameters in bfloat16, into a port with stacked layers"
    )
    table(title, ["", "its own arrays", "peak memory above those", "time"], rows)
