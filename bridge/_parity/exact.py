"""The model in float64, RoPE angles included, written apart from the code that it judges."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from minillm_jax._model.config import ModelConfig
from minillm_jax._model.rope import Rope, frequencies

Hidden = Float[Tensor, "batch time width"]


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
            for branch in (f"layers.{index}.attention", f"layers.{index}.ffn"):
                x = x + self.block(branch, self.block(f"{branch}_norm", x))
        return self.block("head", self.block("norm", x))

    def block(self, name: str, x: Tensor) -> Hidden:
        if name == "embed":
            return self.weights["embed"][x].double()
        x = x.double()
        if name == "head":
            return self._linear("embed" if self.config.tie_embeddings else "head", x)
        if name.endswith("norm"):
            return self._norm(name, x)
        if name.endswith("attention"):
            return self._attention(name, x)
        gate = self._linear(f"{name}.gate", x)
        return self._linear(f"{name}.down", gate * gate.sigmoid() * self._linear(f"{name}.up", x))

    def _linear(self, name: str, x: Hidden) -> Hidden:
        product, bias = x @ self.weights[name].double().T, self.weights.get(f"{name}_bias")
        return product if bias is None else product + bias

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return (
            self.weights[name]
            * x
            / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt()
        )

    def _attention(self, name: str, x: Hidden) -> Hidden:
        config, time = self.config, x.shape[1]
        q, k, v = (
            self._linear(f"{name}.{part}", x).unflatten(2, (-1, config.head_dim)).transpose(1, 2)
            for part in "qkv"
        )
        if config.qk_norm:
            q, k = self._norm(f"{name}.q_norm", q), self._norm(f"{name}.k_norm", k)
        angles = torch.from_numpy(
            np.outer(np.arange(time), frequencies(Rope.of(config), np.float64))
        )
        turned = (torch.complex(*part.chunk(2, -1)) * torch.exp(1j * angles) for part in (q, k))
        q, k = (torch.cat([part.real, part.imag], -1) for part in turned)
        group = config.n_heads // config.n_kv_heads
        shared = list(self.kv_head_of or (head // group for head in range(config.n_heads)))
        scores = q @ k[:, shared].mT * (self.scale or config.head_dim**-0.5)
        if self.causal:
            scores = scores + torch.full((time, time), -math.inf).triu(1)
        mixed = scores.softmax(-1) @ v[:, shared]
        return self._linear(f"{name}.out", mixed.transpose(1, 2).flatten(2))
