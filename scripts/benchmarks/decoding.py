"""The public `generate` against its peers, greedy and with no early stop."""

import dataclasses
import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minillm_jax._base.hardware import cores
from minillm_jax._model.config import ModelConfig
from scripts import outside
from scripts.benchmarks import peers
from scripts.benchmarks.commands import minillm, standard_library
from scripts.benchmarks.machine import machine
from scripts.benchmarks.race import (
    Lap,
    alone,
    our_versions,
    output_of,
    race,
    report,
    table,
    timed,
)

PROMPT_LENGTH = 16


@dataclass(frozen=True)
class Work:
    preset: str
    batch_size: int
    new_tokens: int
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.preset}, {self.batch_size} x {self.new_tokens} new tokens, {self.dtype}"

    def prompts(self) -> np.ndarray:
        return np.random.default_rng(0).integers(100, 2000, (self.batch_size, PROMPT_LENGTH))


def ours(work: Work) -> Lap:
    """Weights are random, here and in the peers: speed does not depend on them."""
    import jax
    from flax import nnx

    from minillm_jax import Decoder, ModelConfig, generate

    fresh = Decoder(ModelConfig.preset(work.preset), rngs=nnx.Rngs(0))
    model = jax.tree.map(lambda weight: weight.astype(work.dtype), fresh)
    return timed(lambda: generate(model, work.prompts(), work.new_tokens, top_k=1), 2)


def hugging_face(work: Work, compiled: bool) -> Lap:
    peers.tune()
    import torch
    import transformers

    from bridge._layouts.hugging_face.families import LLAMA

    fields = LLAMA._config(ModelConfig.preset(work.preset), {}) | {"eos_token_id": None}
    config, device = transformers.AutoConfig.for_model(**fields), peers.device()
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=work.dtype)
    module, prompts = module.to(device).eval(), torch.tensor(work.prompts(), device=device)
    options = {"max_new_tokens": work.new_tokens, "do_sample": False}
    if compiled:
        module.generation_config.cache_implementation = "static"
        if device == "cpu":  # On a GPU, a static cache makes transformers compile by itself.
            module.forward = torch.compile(module.forward)
    return timed(lambda: module.generate(prompts, **options).tolist(), 2)


def llama_cpp(work: Work, program: Path, file: str, flash_attention: bool) -> Lap:
    """Its own benchmark, which times the prompt and each step, and draws no tokens."""
    # Two passes count. It can exit before its last line is written, so it is asked for three.
    sizes = ["-npp", PROMPT_LENGTH, "-ntg", work.new_tokens, "-npl", f"{work.batch_size}," * 3]
    attention = "on" if flash_attention else "off"
    options = ["-t", cores(), "-fa", attention, "-c", 256 * work.batch_size]

    def lap() -> list[float]:
        lines = output_of([program, "-m", file, *sizes, *options, "--output-format", "jsonl"])
        first, second = [json.loads(x)["t"] for x in lines.splitlines() if x.startswith("{")][:2]
        return [0, first, first + second]

    return lap


def mini_llm(work: Work, originals: Path | None) -> Lap:
    import torch

    module, prompts = peers.module(work.preset, originals).eval(), torch.tensor(work.prompts())

    @torch.no_grad()
    def without_a_cache() -> None:  # As the original does it. The twin has no `generate`.
        ids = prompts
        for _ in range(work.new_tokens):
            ids = torch.cat([ids, module(ids)[0][:, -1:].argmax(-1)], dim=1)

    if originals:
        return timed(lambda: module.generate(prompts, work.new_tokens, top_k=1), 2)
    return timed(without_a_cache, 2)


def compare(work: Work, originals: Path | None, rounds: int, against: Path | None) -> None:
    from minillm_jax._model.sizes import count_parameters

    contenders = our_versions(functools.partial(ours, work), against, machine().platform == "cpu")
    with tempfile.TemporaryDirectory() as folder:
        if machine().platform == "cpu":
            file, program = alone(_exported, work, folder), outside.native_llama_cpp()
            theirs = functools.partial(llama_cpp, work, program, file)
            contenders["llama.cpp"] = functools.partial(theirs, False)
            contenders["llama.cpp, flash attention"] = functools.partial(theirs, True)
        if work.preset.startswith("minillm"):
            name = "the original" if originals else "our twin of the original"
            contenders[f"{name}, with no KV cache"] = functools.partial(mini_llm, work, originals)
        else:
            contenders["transformers, static cache, compiled"] = functools.partial(
                hugging_face, work, True
            )
            contenders["transformers, eager"] = functools.partial(hugging_face, work, False)
        results = race(contenders, work.batch_size * work.new_tokens, rounds)
    size = count_parameters(ModelConfig.preset(work.preset)) * (4 if work.dtype == "float32" else 2)
    ceiling = work.batch_size * machine().bandwidth / size
    report(f"Decoding {work}", results, ceiling, "of the bandwidth")


def _exported(work: Work, folder: str) -> str:
    """Our GGUF file of the same model. It must have a tokenizer, though the race uses none."""
    from flax import nnx

    import bridge
    from minillm_jax import Decoder

    Path(folder, "text.txt").write_bytes(standard_library()[:100_000])
    minillm("prepare", f"{folder}/text.txt", "--out", f"{folder}/store")
    model = Decoder(ModelConfig.preset(work.preset), rngs=nnx.Rngs(0))
    options = {"dtype": work.dtype, "tokenizer": f"{folder}/store"}
    bridge.save(model, file := f"{folder}/model.gguf", "gguf", **options)  # type: ignore[arg-type]
    return file


def growth(work: Work, rounds: int) -> None:
    rows = []
    for count in (work.new_tokens, 10 * work.new_tokens):
        longer = functools.partial(ours, dataclasses.replace(work, new_tokens=count))
        [result] = race({"": longer}, count, rounds).values()
        memory = f"{result.peak_bytes / 2**20:,.0f} MiB"
        rows.append([str(count), f"{count / result.rate:.2f} s", f"{result.rate:.0f}", memory])
    table(f"Decoding {work.preset}", ["new tokens", "time", "tokens/s", "peak memory"], rows)
