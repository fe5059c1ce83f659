"""How long a fresh process takes to print its first token, once its caches are warm."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

from scripts.benchmarks.commands import SMOLLM2
from scripts.benchmarks.race import OURS, table

PROMPT = "The capital of France is"
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3])
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0]), flush=True)
"""


def compare(rounds: int) -> None:
    from minillm_jax._io.hub import fetch

    folder = str(fetch(SMOLLM2, None, ["*.json", "*.safetensors"]))  # So that neither asks the Hub.
    commands = {OURS: ["-m", "minillm_jax", "generate", folder, "--prompt", PROMPT]}
    for dtype in ("float32", "bfloat16"):
        commands[f"transformers in {dtype}"] = ["-c", TRANSFORMERS, folder, PROMPT, dtype]
    with tempfile.TemporaryDirectory() as cache:
        # pip has compiled the peer's source, so a checkout must be allowed to keep its bytecode.
        unset = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
        environment = {name: x for name, x in os.environ.items() if name not in unset}
        environment["XDG_CACHE_HOME"] = cache
        laps = [
            [_to_first_output(command, environment) for command in commands.values()]
            for _ in range(rounds + 1)
        ]
    rows = [
        [name, f"{first:.1f} s", f"{statistics.median(x):.1f} s ({min(x):.1f}-{max(x):.1f})"]
        for name, (first, *x) in zip(commands, zip(*laps, strict=True), strict=True)
    ]
    table(
        "From a command's start to SmolLM2-135M's first token", ["", "first start", "later"], rows
    )


def _to_first_output(arguments: Sequence[str], environment: Mapping[str, str]) -> float:
    start, streams = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    child = subprocess.Popen([sys.executable, *arguments], env=environment, **streams)  # type: ignore[call-overload]
    output = child.stdout.read(len(PROMPT) + 1)  # Both repeat the prompt first.
    seconds = time.perf_counter() - start
    errors = child.communicate()[1]
    if child.returncode or len(output) <= len(PROMPT):
        sys.exit(errors.decode())
    return seconds
