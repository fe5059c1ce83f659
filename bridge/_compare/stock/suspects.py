"""The usual faults of a port, each tried on the block that failed."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bridge._compare.report.tolerance import relative_l2
from bridge._compare.stock.exact import Exact
from bridge._layouts.table import ROTATED
from minillm_jax._model.rope import pairing_order

THETAS = (100, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 2.5e4, 5e4, 1e5, 1.3e5, 2e5, 2.5e5, 5e5, 1e6, 5e6, 1e7)
EPSILONS = (0, *(10.0**-power for power in range(1, 9)))

Suspect = tuple[str, Exact]


def name_the_cause(
    exact: Exact,
    block: str,
    x: Tensor,
    outputs: Mapping[str, Any],
    stated: Mapping[str, float],
    tolerance: float,
) -> str | None:
    """`outputs` are the block's, by framework. `stated` is what PyTorch's config says."""
    expected = exact.block(block, x)
    side = max(outputs, key=lambda name: relative_l2(outputs[name], expected))
    best = min(
        (
            (relative_l2(outputs[side], suspect.block(block, x)), cause)
            for cause, suspect in _suspects(exact, block, stated)
        ),
        default=(math.inf, ""),
        key=lambda fit: (math.isnan(fit[0]), fit[0]),
    )
    explains = best[0] <= min(tolerance, relative_l2(outputs[side], expected) / 2)
    return best[1].format(side=side) if explains else None


def _suspects(exact: Exact, block: str, stated: Mapping[str, float]) -> Iterator[Suspect]:
    config, weights = exact.config, exact.weights
    if block.endswith("norm") or (block.endswith("attention") and config.qk_norm):
        for eps in (stated.get("norm_eps", 0), *EPSILONS):
            cause = f"norm epsilon: {{side}} uses {eps:g}, not {config.norm_eps:g}"
            yield cause, _with_config(exact, norm_eps=eps)
    if block.endswith("ffn"):
        gate, up = f"{block}.gate", f"{block}.up"
        yield "swapped gate and up", _with_weights(exact, {gate: weights[up], up: weights[gate]})
    if block.endswith("attention"):
        yield from _rope_suspects(exact, block, stated)
        yield from _attention_suspects(exact, block)
    for name, weight in weights.items():
        if f"{name}.".startswith(f"{block}.") and weight.ndim == 2 and len(weight) == len(weight.T):
            cause = f"a transposed square weight: {name.rpartition('.')[2]}"
            yield cause, _with_weights(exact, {name: weight.T})
            if ROTATED.fullmatch(name):  # Transposed while its rows were in (even, odd) pairs.
                there, back = (
                    pairing_order(len(weight), config.head_dim, way) for way in (False, True)
                )
                yield cause, _with_weights(exact, {name: weight[there].T[back]})


def _rope_suspects(exact: Exact, block: str, stated: Mapping[str, float]) -> Iterator[Suspect]:
    config = exact.config
    rotated = {
        n: w for n, w in exact.weights.items() if n.startswith(f"{block}.") and ROTATED.fullmatch(n)
    }
    for to_halves, parts in itertools.product((True, False), ("qk", "q", "k")):
        reordered = {
            name: weight[pairing_order(len(weight), config.head_dim, to_halves)]
            for name, weight in rotated.items()
            if name[len(block) + 1] in parts
        }
        cause = (
            f"RoPE pairing: (even, odd) pairs against halves of a head, in {' and '.join(parts)}"
        )
        yield cause, _with_weights(exact, reordered)
    for theta in (stated.get("rope_theta", THETAS[0]), *THETAS):
        cause = f"RoPE theta: {{side}} uses {theta:g}, not {config.rope_theta:g}"
        yield cause, _with_config(exact, rope_theta=theta)
    if config.rope_dim or config.rope_layers:
        whole = _with_config(exact, rope_dim=0, rope_layers=(), rope_scaling=None)
        yield "RoPE: {side} turns all of every head", whole
    if config.rope_scaling:
        yield "RoPE scaling: {side} leaves it out", _with_config(exact, rope_scaling=None)


def _attention_suspects(exact: Exact, block: str) -> Iterator[Suspect]:
    config = exact.config
    heads, kv_heads, dim = config.n_heads, config.n_kv_heads, config.head_dim
    yield "a missing causal mask in {side}", dataclasses.replace(exact, causal=False)
    if config.windows:
        yield "the sliding window: {side} leaves it out", _with_config(exact, windows=())
    if config.attention_cap:
        cause = "the cap on the scores: {side} leaves it out, as transformers' sdpa kernel does"
        yield cause, _with_config(exact, attention_cap=None)
    scales = {
        "1": 1.0,
        "1 / head_dim": 1 / dim,
        "sqrt(head_dim)": dim**0.5,
        "1 / sqrt(d_model)": config.d_model**-0.5,
        "1 / sqrt(n_heads)": heads**-0.5,
        "1 / head_dim ** 0.25": dim**-0.25,
        "2 / sqrt(head_dim)": 2 * dim**-0.5,
        "0.5 / sqrt(head_dim)": 0.5 * dim**-0.5,
    }
    for formula, scale in scales.items():
        cause = f"attention scale: {{side}} uses {formula}, not 1 / sqrt(head_dim)"
        yield cause, dataclasses.replace(exact, scale=scale)
    if kv_heads > 1:
        usual = torch.arange(heads) // (heads // kv_heads)
        orders = {
            "tiles the KV heads (h % kv_heads) instead of repeating each": torch.arange(heads)
            % kv_heads,
            "has the KV heads reversed": kv_heads - 1 - usual,
            "has the KV heads shifted up by one": (usual - 1) % kv_heads,
            "has the KV heads shifted down by one": (usual + 1) % kv_heads,
        }
        for what, order in orders.items():
            yield (
                f"KV head order: {{side}} {what}",
                dataclasses.replace(exact, kv_head_of=tuple(order.tolist())),
            )
        k, v = f"{block}.k", f"{block}.v"
        yield "swapped k and v", _with_weights(exact, {k: exact.weights[v], v: exact.weights[k]})


def _with_weights(exact: Exact, changed: Mapping[str, Tensor]) -> Exact:
    return dataclasses.replace(exact, weights={**exact.weights, **changed})


def _with_config(exact: Exact, **changes: Any) -> Exact:
    return dataclasses.replace(exact, config=dataclasses.replace(exact.config, **changes))
