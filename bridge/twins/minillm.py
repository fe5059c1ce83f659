"""mini-llm's model in PyTorch."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from bridge.twins.pico import Norm, linear, rotate_pairs
from minillm_jax._model.config import minillm_ffn_dim

Hidden = Float[Tensor, "batch time d_model"]


def _norm(config: Any) -> Norm:
    return Norm(config.d_model, getattr(config, "norm_eps", 1e-6))


class _Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        theta = getattr(config, "rope_theta", 10_000.0)
        self.heads, self.dropout, self.theta = config.n_heads, config.dropout, theta
        self.qkv = linear(config.d_model, 3 * config.d_model)
        self.proj = linear(config.d_model, config.d_model)

    def forward(self, x: Hidden) -> Hidden:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        mixed = functional.scaled_dot_product_attention(
            rotate_pairs(q, 0, self.theta).transpose(1, 2),
            rotate_pairs(k, 0, self.theta).transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=self.dropout * self.training,
            is_causal=True,
        )
        return self.proj(mixed.transpose(1, 2).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w_gate, self.w_up = linear(width, hidden), linear(width, hidden)
        self.w_down = linear(hidden, width)

    def forward(self, x: Hidden) -> Hidden:
        gate = functional.silu(self.w_gate(x))
        return self.w_down(gate * self.w_up(x))


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.norm1 = _norm(config)
        self.attn = _Attention(config)
        self.norm2 = _norm(config)
        self.ffn = _FeedForward(config.d_model, minillm_ffn_dim(config.d_model, config.ffn_mult))

    def forward(self, x: Hidden) -> Hidden:
        for norm, branch in ((self.norm1, self.attn), (self.norm2, self.ffn)):
            x = x + functional.dropout(branch(norm(x)), self.dropout, self.training)
        return x


class GPT(nn.Module):
    """`config` is a mapping or an object with mini-llm's eight fields.

    A fork's may have `rope_theta` and `norm_eps` too.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.cfg = config = SimpleNamespace(**config) if isinstance(config, Mapping) else config
        self.embed = nn.Embedding(config.vocab_size, config.d_model)
        self.blocks = nn.ModuleList(_Layer(config) for _ in range(config.n_layers))
        self.norm = _norm(config)
        self.head = linear(config.d_model, config.vocab_size)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                writes_residual = name.split(".")[-2] in ("proj", "w_down")
                nn.init.normal_(
                    weight, std=0.02 * (2 * config.n_layers) ** (-0.5 * writes_residual)
                )

    def forward(
        self,
        idx: Int[Tensor, "batch time"],
        targets: Int[Tensor, "batch time"] | None = None,
        loss_mask: Float[Tensor, "batch time"] | None = None,
    ) -> tuple[Float[Tensor, "batch time vocab"], Float[Tensor, ""] | None]:
        if idx.shape[1] > self.cfg.context_len:
            raise ValueError(
                f"{idx.shape[1]} tokens are past the context of {self.cfg.context_len}."
            )
        x = self.embed(idx)
        for layer in self.blocks:
            x = layer(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits, None
        losses = functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
        )
        counts = losses.new_ones(losses.shape) if loss_mask is None else loss_mask.flatten().float()
        return logits, (losses * counts).sum() / counts.sum().clamp_min(1)
