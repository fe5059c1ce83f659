"""The model in float64, RoPE angles included, written apart from the code that it judges."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from minillm_jax._model.config import ModelConfig, layer_windows
from minillm_jax._model.rope import Rope, frequencies
from minillm_jax._model.rope_scaling import amplitude, turning_point

Hidden = Float[Tensor, "batch time width"]
Heads = Float[Tensor, "batch heads time dim"]


def branch(config: ModelConfig, name: str) -> list[str]:
    """The blocks that lead from the residual stream back to it."""
    before, after = config.norm_place != "after", config.norm_place != "before"
    return [*([f"{name}_norm"] if before else []), name, *([f"{name}_post_norm"] if after else [])]


@dataclass(frozen=True)
class Exact:
    config: ModelConfig
    weights: Mapping[str, Tensor]
    """By our names. Each is widened when it is used, so there is no float64 copy of them all."""

    # Ways of getting attention wrong, for trying suspects.
    scale: float | None = None
    causal: bool = True
    kv_head_of: tuple[int, ...] | None = None

    def __call__(self, tokens: Int[Tensor, "batch time"]) -> Float[Tensor, "batch time vocab"]:
        x = self.block("embed", tokens)
        for index in range(self.config.n_layers):
            for name in ("attention", "ffn"):
                y = x
                for part in branch(self.config, name):
                    y = self.block(f"layers.{index}.{part}", y)
                x = x + self.config.residual_scale * y
        return self.block("head", self.block("norm", x))

    def block(self, name: str, x: Tensor) -> Hidden:
        if name == "embed":
            return self.weights["embed"][x].double() * self.config.embedding_scale
        x = x.double()
        if name == "head":
            logits = self._linear("embed" if self.config.tie_embeddings else "head", x)
            return _capped(logits.div_(self.config.logit_divisor), self.config.logit_cap)
        if name.endswith("norm"):
            return self._norm(name, x)
        if name.endswith("attention"):
            return self._attention(name, x)
        stacks = [self.weights[f"{name}.{part}"] for part in ("gate", "up", "down")]
        return self._mixture(name, x, stacks) if self.config.n_experts else self._mlp(x, *stacks)

    def _mixture(self, name: str, x: Hidden, stacks: list[Tensor]) -> Hidden:
        probabilities = self._linear(f"{name}.router", x).softmax(-1)
        chosen = probabilities.topk(self.config.experts_per_token).indices
        shares = probabilities * torch.zeros_like(probabilities).scatter(-1, chosen, 1)
        if self.config.norm_topk_prob:
            shares = shares / shares.sum(-1, keepdim=True)
        y = torch.zeros_like(x)
        for number, expert in enumerate(zip(*stacks, strict=True)):
            takes = (chosen == number).any(-1)
            y[takes] += shares[takes][:, number, None] * self._mlp(x[takes], *expert)
        return y

    def _mlp(self, x: Tensor, to_gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate = x @ to_gate.double().T
        if self.config.activation == "silu":
            opening = gate.sigmoid()
        else:
            opening = (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
        return (gate * opening * (x @ up.double().T)) @ down.double().T

    def _linear(self, name: str, x: Hidden) -> Hidden:
        product, bias = x @ self.weights[name].double().T, self.weights.get(f"{name}_bias")
        return product if bias is None else product + bias

    def _norm(self, name: str, x: Tensor) -> Tensor:
        size = (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt()
        return (self.weights[name].double() + self.config.norm_offset) * x / size

    def _attention(self, name: str, x: Hidden) -> Hidden:
        config, time, layer = self.config, x.shape[1], int(name.split(".")[1])
        q, k, v = (self._heads(f"{name}.{part}", x) for part in "qkv")
        q, k = (_turned(part, Rope.of(config, layer)) for part in (q, k))
        group = config.n_heads // config.n_kv_heads
        shared = list(self.kv_head_of or (head // group for head in range(config.n_heads)))
        scale = self.scale or config.attention_scale or config.head_dim**-0.5
        scores = _capped(q @ k[:, shared].mT * scale, config.attention_cap)
        if self.causal:
            scores = scores + torch.full((time, time), -math.inf).triu(1)
        if window := layer_windows(config)[layer]:
            scores = scores + torch.full((time, time), -math.inf).tril(-window)
        mixed = scores.softmax(-1) @ v[:, shared]
        return self._linear(f"{name}.out", mixed.transpose(1, 2).flatten(2))

    def _heads(self, name: str, x: Hidden) -> Heads:
        y, norm = self._linear(name, x), f"{name}_norm"
        if norm in self.weights:  # Its length tells whether it takes one head or all.
            y = self._norm(norm, y.unflatten(2, (-1, len(self.weights[norm])))).flatten(2)
        return y.unflatten(2, (-1, self.config.head_dim)).transpose(1, 2)


def _turned(x: Heads, rope: Rope) -> Heads:
    time, turning = x.shape[2], rope.head_dim - rope.still
    if not turning:
        return x
    rates = frequencies(rope, np.float64, is_long=time > (turning_point(rope.scaling) or time))
    angles = torch.from_numpy(np.outer(np.arange(time), rates))
    pairs = torch.complex(*x[..., :turning].chunk(2, -1)) * torch.exp(1j * angles)
    pairs = pairs * amplitude(rope.scaling)
    return torch.cat([pairs.real, pairs.imag, x[..., turning:]], -1)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x
