"""Pico Decoder in PyTorch. Every Pico export carries this file, so it imports only torch."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

KeysAndValues = tuple[Tensor, Tensor]  # Each [batch, time, kv_heads, head_dim].


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


def rotate_pairs(x: Tensor, first_position: int, theta: float) -> Tensor:
    """RoPE on [batch, time, heads, dim]. With no stored table, a cast cannot spoil one."""
    time, dim = x.shape[1], x.shape[3]
    steps = torch.arange(0, dim, 2, device=x.device, dtype=torch.float32)
    positions = torch.arange(first_position, first_position + time, device=x.device)
    angles = positions[:, None, None] * (theta ** (steps / dim)).reciprocal()
    even, odd = x.float().unflatten(3, (-1, 2)).unbind(4)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos * even - sin * odd, sin * even + cos * odd], 4).flatten(3).to(x.dtype)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, heads = config.d_model, config.attention_n_heads
        self.head_dim, self.theta = width // heads, config.position_emb_theta
        kv_width = (config.attention_n_kv_heads or heads) * self.head_dim
        self.q_proj = linear(width, width)
        self.k_proj = linear(width, kv_width)
        self.v_proj = linear(width, kv_width)
        self.o_proj = linear(width, width)

    def forward(
        self, x: Tensor, visible: Tensor | None, past: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues]:
        """`visible` is [batch, 1, time, source], or None for plain causal attention."""
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(x).unflatten(2, (-1, self.head_dim)) for project in projections)
        seen = past[0].shape[1] if past else 0
        q, k = rotate_pairs(q, seen, self.theta), rotate_pairs(k, seen, self.theta)
        if past:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        mixed = functional.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=visible,
            is_causal=visible is None,
            enable_gqa=True,
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), (k, v)


class _FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w_0, self.w_1, self.w_2 = (
            linear(width, hidden),
            linear(width, hidden),
            linear(hidden, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        gate = functional.silu(self.w_0(x))
        return self.w_2(gate * self.w_1(x))


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        # In the original's order, by which an optimizer numbers its state.
        self.attention = _Attention(config)
        self.swiglu = _FeedForward(config.d_model, config.activation_hidden_dim)
        self.attention_norm = Norm(config.d_model, config.norm_eps)
        self.swiglu_norm = Norm(config.d_model, config.norm_eps)

    def forward(
        self, x: Tensor, visible: Tensor | None, past: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues]:
        attended, present = self.attention(self.attention_norm(x), visible, past)
        x = x + attended
        return x + self.swiglu(self.swiglu_norm(x)), present


class PicoDecoder(nn.Module):
    """`config` is a mapping or an object with the fields of a Pico config.json."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config = SimpleNamespace(**config) if isinstance(config, Mapping) else config
        self.embedding_proj = nn.Embedding(config.vocab_size, config.d_model)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.n_layers))
        self.output_norm = Norm(config.d_model, config.norm_eps)
        self.de_embedding_proj = linear(config.d_model, config.vocab_size)

    def forward(
        self,
        input_ids: Tensor,
        past_key_values: Sequence[KeysAndValues] | None = None,
        use_cache: bool = False,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[KeysAndValues, ...] | None]:
        """Ids [batch, time] to float32 logits [batch, time, vocab], and the cache if asked.

        `attention_mask` is [batch, past + time], with 0 on padding.
        """
        seen = past_key_values[0][0].shape[1] if past_key_values else 0
        total = seen + input_ids.shape[1]
        if total > self.config.max_seq_len:
            raise ValueError(f"{total} tokens are past the context of {self.config.max_seq_len}.")
        visible = None
        if seen or attention_mask is not None:
            source = torch.arange(total, device=input_ids.device)
            reader = source[seen:, None]
            visible = (source <= reader)[None, None]
            if attention_mask is not None:  # Padding sees itself, or its softmax would be empty.
                visible = visible & (attention_mask[:, None, None].bool() | (source == reader))
        x, presents = self.embedding_proj(input_ids), []
        for index, layer in enumerate(self.layers):
            x, present = layer(x, visible, past_key_values[index] if past_key_values else None)
            presents += [present] if use_cache else []
        return self.de_embedding_proj(self.output_norm(x)).float(), tuple(presents) or None
