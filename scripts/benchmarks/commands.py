"""Whole commands, each in a fresh process: their time and their peak memory."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts import flax_twins
from scripts.benchmarks.race import alone, table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TPU_RUNS = (
    ("pico-tiny", "v5e-8", 64),
    ("pico-medium", "v5e-8", 64),
    ("pico-large", "v5e-8", 64),
    ("llama3-8b", "v6e-32", 32),
    ("llama3-8b", "v5e-256", 256),
)


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def minillm(*arguments: object) -> Cost:
    command, start = (
        [sys.executable, "-m", "minillm_jax", *map(str, arguments)],
        time.perf_counter(),
    )
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as errors:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
        assert child.stdout
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(output + errors.read())
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024, output)


TARGETS = ("llama", "minillm", "pico")


def convert() -> None:
    rows = []
    for layers in (1, 24):  # The last has 2.0 billion parameters.
        with tempfile.TemporaryDirectory() as folder:
            parameters = alone(write_model, f"{folder}/source", layers)
            idle = minillm("inspect", f"{folder}/source").peak_bytes
            there = minillm("convert", f"{folder}/source", f"{folder}/ours", "--to", "jax")
            costs = [there]
            for layout in TARGETS:
                with tempfile.TemporaryDirectory() as out:
                    costs += [minillm("convert", f"{folder}/ours", f"{out}/x", "--to", layout)]
        cells = (f"{(x.peak_bytes - idle) / 1e9:.2f} GB, {x.seconds:.0f} s" for x in costs)
        rows.append([str(layers), f"{parameters / 1e9:.2f} billion", *cells])
    header = ["layers", "parameters", "llama to jax", *(f"jax to {name}" for name in TARGETS)]
    table(f"Converting bfloat16: memory above the idle {idle / 1e9:.2f} GB, and time", header, rows)


def write_model(folder: str, layers: int) -> int:
    import ml_dtypes

    from bridge._write.save import write
    from minillm_jax import ModelConfig
    from minillm_jax._checkpoint.lazy_array import LazyArray
    from minillm_jax._checkpoint.snapshot import Snapshot
    from minillm_jax._model.sizes import count_parameters, weight_shapes

    sizes = {"vocab_size": 49152, "d_model": 2048, "ffn_dim": 10240, "n_layers": layers}
    heads = {"n_heads": 16, "n_kv_heads": 8}
    config = ModelConfig.preset("llama3-8b", **sizes, **heads, rope_theta=1e4, norm_eps=1e-6)
    row = np.random.default_rng(0).standard_normal(10240).astype(ml_dtypes.bfloat16)
    weights = {
        name: LazyArray.of(np.broadcast_to(row[: shape[-1]], shape))
        for name, shape in weight_shapes(config).items()
    }
    write(Snapshot(config, weights), folder, "llama", force=False)
    return count_parameters(config)


def standard_library() -> bytes:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(file.read_bytes() for file in files)


def write_corpus(folder: Path, megabytes: int) -> Path:
    text = standard_library()
    with (folder / "one.txt").open("wb") as file:
        file.writelines([text] * round(megabytes * 1e6 / len(text)))
    return folder / "one.txt"


def prepare() -> None:
    text, rows = standard_library(), []
    for megabytes in (50, 500):
        with tempfile.TemporaryDirectory() as folder:
            source = write_corpus(Path(folder), megabytes)
            before = alone(_library_rate, text.decode())
            cost = minillm("prepare", source, "--tokenizer", SMOLLM2, "--out", f"{folder}/store")
            theirs, size = (before + alone(_library_rate, text.decode())) / 2, source.stat().st_size
        ours = size / cost.seconds
        rates = (f"{ours / 1e6:.2f}", f"{theirs / 1e6:.2f}", f"{ours / theirs:.0%}")
        rows.append([f"{size / 1e6:.0f} MB", *rates, f"{cost.peak_bytes / 2**20:.0f} MiB"])
    header = [
        "one file of",
        "MB/s, start-up included",
        "the library's MB/s",
        "share",
        "peak memory of any one process",
    ]
    table("Preparing Python's standard library with SmolLM2's tokenizer", header, rows)


def _library_rate(text: str) -> float:
    from minillm_jax._data.text.tokenizer import Tokenizer

    backend, repeats = Tokenizer.open(SMOLLM2).backend, 6
    pieces = [text[at : at + 2**15] for at in range(0, len(text), 2**15)]
    start = time.perf_counter()
    for _ in range(repeats):
        backend.encode_batch_fast(pieces, add_special_tokens=False)
    return repeats * len(text.encode()) / (time.perf_counter() - start)


def parity() -> None:
    minillm("inspect", SMOLLM2)  # So that the download is not timed.
    rows = []
    for precision in ("float32", "mixed"):
        cost = minillm("parity", SMOLLM2, "--precision", precision, "--json")
        report = json.loads(cost.output)
        [logits] = [row for row in report["rows"] if row["level"] == "logits"]
        figures = (logits[key] for key in ("error", "tolerance", "flax_floor", "torch_floor"))
        nearest = max(row["error"] / row["tolerance"] for row in report["rows"] if row["error"])
        rows.append(
            [precision, *(f"{x:.1e}" for x in figures), f"{nearest:.0%}", f"{cost.seconds:.0f} s"]
        )
    header = [
        "logits",
        "tolerance",
        "Flax floor",
        "PyTorch floor",
        "worst row's share of its tolerance",
    ]
    table("The default parity check of SmolLM2-135M", ["precision", *header, "time"], rows)


def gpu_compiler() -> None:
    small = "minillm-124m --topology h100-1 --batch-size 32 --remat none"
    large = "llama3-8b --topology h100-8 --batch-size 8 --seq-len 8192 --remat full"
    rows = []
    spread = "minillm-124m --topology h100-8 --batch-size 256 --microbatch-size 8 --remat none"
    for flags in (small, f"{small} --packed", spread, large, f"{large} --scan-layers"):
        plan = json.loads(minillm("plan", "--json", "--preset", *flags.split()).output)
        moved = plan["bytes_outside_matmuls"]
        rows.append(
            [
                f"`{flags}`",
                f"{plan['peak_bytes'] / 2**30:.2f} GiB",
                *(f"{moved[x] / 1e9:,.1f} GB" for x in ("total", "with_slices_whole")),
                f"{sum(plan['bytes_in_matmuls'].values()) / 1e9:,.1f} GB",
                f"{sum(plan['bytes_sent'].values()) / 1e9:,.2f} GB",
                f"{plan['roofline']['tokens_per_s']:,.0f}",
            ]
        )
    header = ["`--preset`", "peak a card", "traffic", "with slices whole", "in matmuls", "sent"]
    table("Steps compiled for H100s", [*header, "roofline, tokens/s"], rows)


def tpu() -> None:
    rows = []
    for preset, topology, batch_size in TPU_RUNS:
        chips, cells = int(topology.partition("-")[2]), []
        for precision in ("bfloat16", "mixed"):
            flags = f"""plan --json --preset {preset} --topology {topology} --precision {precision}
                --batch-size {batch_size} --microbatch-size {batch_size // chips}
                --mesh fsdp={chips} --remat full"""
            plan = json.loads(minillm(*flags.split()).output)
            assert plan["attention"] == "splash"
            print(preset, topology, precision, plan["peak_bytes"], file=sys.stderr)
            cells.append(f"{plan['peak_bytes'] / 2**30:.2f} GiB, {plan['compile_seconds']:.0f} s")
        rows.append([preset, topology, str(batch_size), *cells])
    header = ["model", "topology", "batch", "bfloat16", "mixed"]
    table("Peak memory a chip, and time to compile", header, rows)


def ports() -> None:
    rows = []
    for name, twin in flax_twins.TWINS.items():
        for real in (False, True):
            found = flax_twins.run(name, real)
            assert found["same_as_transformers"] and found["same_on_return"]
            assert found["spoiled"] == f"{found['blamed'][0]}.weight", found
            rows.append(
                [
                    twin.checkpoint if real else f"{name}, 3 layers",
                    f"{found['parameters'] / 1e6:.2f}M",
                    *(f"{found[key]:.1e}" for key in ("error", "tolerance")),
                    *(f"{found[f'{key}_seconds']:.0f} s" for key in ("parity", "locating")),
                    f"{found['parity_bytes'] / 1e9:.1f} GB",
                    f"{found['match_seconds']:.0f} s",
                ]
            )
    header = [
        "model",
        "parameters",
        "error",
        "tolerance",
        "parity",
        "with a fault",
        "memory",
        "match",
    ]
    table("transformers' Flax ports; memory is parity's, above the weights", header, rows)
