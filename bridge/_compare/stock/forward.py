"""The forward levels: each block, how they are wired, the logits, the loss and the KV cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jaxtyping import Array, Int
from torch import Tensor

from bridge._compare.report.figures import by_positions
from bridge._compare.report.findings import Row
from bridge._compare.report.tolerance import Judge, relative_l2
from bridge._compare.stock.exact import branch
from bridge._compare.stock.names import Call
from minillm_jax._model.calls import set_context
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.context import Context, for_tokens
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.rope import Rope
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._ops.execution import Execution

LEVELS = {"embed": "embedding", "attention": "attention", "ffn": "feed-forward", "head": "head"}
SINGLE_TOKENS = 4


def level_of(block: str) -> str:
    return LEVELS.get(block.rpartition(".")[2], "norm")


def flax_blocks(model: Decoder, execution: Execution) -> Callable[[str, Tensor], Array]:
    """Runs one of the model's own modules on an input from PyTorch."""

    @functools.partial(jax.jit, static_argnums=0)
    def apply(level: str, parts: Any, x: Array) -> Array:
        module = set_context(nnx.unflatten(*parts), Context(execution))
        if level == "embedding":
            return module.embed_tokens(x).astype(execution.residual_dtype)
        if level == "head":
            return module.unembed(x)
        x = x.astype(execution.residual_dtype)
        if level == "attention":
            return module(
                x,
                for_tokens(Context(execution), jnp.zeros(x.shape[:2], int), Rope.of(model.config)),
            )
        return module(x)

    def block(name: str, x: Tensor) -> Array:
        if name == "embed":
            return apply("embedding", nnx.flatten(model), jnp.asarray(x.numpy(), jnp.int32))
        hidden = jnp.asarray(x.float().numpy())
        if name == "head":
            return apply("head", nnx.flatten(model), hidden)
        owner = model.layers[int(name.split(".")[1])] if "." in name else model
        return apply(level_of(name), nnx.flatten(getattr(owner, name.rpartition(".")[2])), hidden)

    return block


def with_the_outer_steps(
    calls: Mapping[str, Call], config: ModelConfig, blocks: Sequence[str], logits: Tensor
) -> dict[str, Call]:
    """Our embedding and head include their scale and cap, which PyTorch may apply outside them."""
    whole = dict(calls)
    if config.embedding_scale != 1 and calls.keys() >= set(blocks[:2]):
        whole["embed"] = Call(calls["embed"].input, calls[blocks[1]].input)
    if (config.logit_cap or config.logit_divisor != 1) and "head" in calls:
        whole["head"] = Call(calls["head"].input, logits)
    return whole


def wiring_faults(
    calls: Mapping[str, Call],
    paths: Mapping[str, str],
    logits: Tensor,
    judge: Judge,
    config: ModelConfig,
) -> Iterator[tuple[str, Row]]:
    """Where PyTorch does more between its blocks than pass outputs on and add the residual.

    Gives the block that follows the fault, and a row that names the module which holds it.
    """
    blocks, branches = list(paths), [branch(config, name) for name in ("attention", "ffn")]
    for index, (before, block) in enumerate(zip(blocks, [*blocks[1:], "logits"], strict=True)):
        ends_a_branch = before.rpartition(".")[2] in (one[-1] for one in branches)
        start = blocks[index + 1 - len(branches[0])] if ends_a_branch else before
        if not calls.keys() >= {before, start, *([block] if block != "logits" else [])}:
            continue
        found = logits if block == "logits" else calls[block].input
        expected = calls[before].output
        if ends_a_branch:
            expected = calls[start].input + expected * config.residual_scale
        tolerance = judge.rtol or 2 * max(torch.finfo(x.dtype).eps for x in (found, expected))
        error = relative_l2(found, expected)
        if error > tolerance:
            owner = paths[before].rpartition(".")[0] if "." in before else paths[before]
            what = "added to the residual stream" if ends_a_branch else "passed on"
            scaled = ends_a_branch and config.residual_scale != 1
            how = f"times {config.residual_scale:g}" if scaled else "as it is"
            note = f"the output of {paths[before]} is not {what} {how}"
            yield block, Row("wiring", owner, error, tolerance, note=note)


def next_tokens(tokens: Int[np.ndarray, "batch time"]) -> Int[np.ndarray, "batch time"]:
    return np.roll(tokens, -1, axis=1)


def token_losses(logits: Tensor, tokens: np.ndarray) -> Tensor:
    targets = torch.from_numpy(next_tokens(tokens)).long().to(logits.device)
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), reduction="none"
    )


def loss_row(
    model: Decoder, tokens: np.ndarray, execution: Execution, logits: Sequence[Any], judge: Judge
) -> Row:
    """The floor is that of the tokens' losses: in one mean, errors can cancel by luck."""
    flax, pytorch, exact = (x if x is None else _float64_losses(x, tokens) for x in logits)
    assert pytorch is not None
    ours = float(model.loss(tokens, next_tokens(tokens), precision=execution.precision))
    row = judge.row("loss", "loss", flax, pytorch, exact)
    error = float((ours - pytorch.mean()).abs() / pytorch.square().mean().sqrt())
    return dataclasses.replace(
        row, error=error, note=f"Flax {ours:.6f}, PyTorch {pytorch.mean():.6f}"
    )


def _float64_losses(logits: Any, tokens: np.ndarray) -> Tensor:
    targets, losses = torch.from_numpy(next_tokens(tokens)).long()[..., None], []
    for part in by_positions(logits):
        here, targets = targets.tensor_split([part.shape[1]], dim=1)
        losses.append(-part.log_softmax(-1).gather(-1, here))
    return torch.cat(losses, 1).flatten()


def cache_row(
    model: Decoder, tokens: np.ndarray, execution: Execution, uncached: Any, tolerance: float
) -> Row:
    """A long chunk, and then one token at a time."""
    batch, time = tokens.shape
    cache, pieces = model.new_cache(batch, time, precision=execution.precision), []
    first, point = max(time - SINGLE_TOKENS, 1), turning_point(model.config.rope_scaling) or time
    first = max(first, point + 1) if point < time else first  # No cache lasts past that point.
    for chunk in np.split(tokens, range(first, time), axis=1):
        logits, cache = model.extend(chunk, cache, precision=execution.precision)
        pieces.append(logits)
    error = relative_l2(np.concatenate(pieces, 1), uncached)
    return Row("cache", "cached against uncached", error, tolerance)
