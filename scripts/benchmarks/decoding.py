"""The public `generate` against transformers' and mini-llm's, greedy and with no early stop."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minillm_jax._model.config import ModelConfig
from scripts.benchmarks import peers
from scripts.benchmarks.machine import machine
from scripts.benchmarks.race import Contender, Lap, race, report, table, timed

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

    from minillm_jax import Decoder, generate

    fresh = Decoder(ModelConfig.preset(work.preset), rngs=nnx.Rngs(0))
    model = jax.tree.map(lambda weight: weight.astype(work.dtype), fresh)
    return timed(lambda: generate(model, work.prompts(), work.new_tokens, top_k=1), 2)


def hugging_face(work: Work, compiled: bool) -> Lap:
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


def compare(work: Work, originals: Path | None, rounds: int) -> None:
    from minillm_jax._model.weights import count_parameters

    contenders: dict[str, Contender] = {"minillm-jax": functools.partial(ours, work)}
    if work.preset.startswith("minillm"):
        contenders[peers.name(originals)] = functools.partial(mini_llm, work, originals)
    else:
        contenders["transformers"] = functools.partial(hugging_face, work, False)
        contenders["transformers, compiled"] = functools.partial(hugging_face, work, True)
    size = count_parameters(ModelConfig.preset(work.preset)) * (4 if work.dtype == "float32" else 2)
    results = race(contenders, work.batch_size * work.new_tokens, rounds)
    ceiling = work.batch_size * machine().bandwidth / size
    report(f"Decoding {work}", results, ceiling, "of the bandwidth")


def growth(work: Work, rounds: int) -> None:
    rows = []
    for count in (work.new_tokens, 10 * work.new_tokens):
        longer = functools.partial(ours, dataclasses.replace(work, new_tokens=count))
        [result] = race({"": longer}, count, rounds).values()
        memory = f"{result.peak_bytes / 2**20:,.0f} MiB"
        rows.append([str(count), f"{count / result.rate:.2f} s", f"{result.rate:.0f}", memory])
    table(f"Decoding {work.preset}", ["new tokens", "time", "tokens/s", "peak memory"], rows)
