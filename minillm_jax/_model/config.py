"""The shape of a model, and the named presets."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from minillm_jax._errors import InputError, require
from minillm_jax._limits import require_within

Precision = Literal["float32", "mixed", "bfloat16"]
Remat = Literal["none", "minimal", "full"]

DERIVED = ("n_kv_heads", "head_dim", "ffn_dim")
"""The sizes that follow the others when they are given as 0."""
FREE_TO_CHANGE = ("dropout", "context_len")
"""The fields that may change once a model has its weights."""


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Slows RoPE's rotations for longer contexts: all ("linear") or the slow ones ("llama3")."""

    kind: Literal["linear", "llama3"]
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context_len: int = 8192

    def __post_init__(self) -> None:
        require(
            self.kind in ("linear", "llama3"),
            f"RoPE scaling {self.kind!r} is not supported; use 'linear' or 'llama3'.",
        )
        require(
            0 < self.factor < math.inf and 0 < self.low_freq_factor < self.high_freq_factor,
            "RoPE scaling needs factor > 0 and 0 < low_freq_factor < high_freq_factor.",
        )


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that decides which function a set of weights computes."""

    vocab_size: int
    context_len: int
    d_model: int
    n_layers: int
    n_heads: int
    n_kv_heads: int = 0
    """Key and value heads. 0 stands for `n_heads`."""
    head_dim: int = 0
    """0 stands for `d_model / n_heads`."""
    ffn_dim: int = 0
    """The SwiGLU width. 0 stands for mini-llm's: 8/3 of `d_model`, rounded up to 64."""
    tie_embeddings: bool = True
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    """Biases on the query, key and value projections, as in Qwen2."""
    qk_norm: bool = False
    """An RMSNorm on each query and key head before RoPE, as in Qwen3."""
    dropout: float = 0.0
    init: Literal["minillm", "pico"] = dataclasses.field(default="minillm", compare=False)
    """Whose way of drawing fresh weights to follow."""

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context_len", "d_model", "n_layers", "n_heads"):
            _require_count(name, getattr(self, name))
        require_within("n_layers", self.n_layers)
        require(
            self.head_dim or self.d_model % self.n_heads == 0,
            f"{self.n_heads} heads do not divide the width {self.d_model}; "
            "choose a d_model that is a multiple of n_heads.",
        )
        for name, default in self._derived().items():
            object.__setattr__(self, name, getattr(self, name) or default)
            _require_count(name, getattr(self, name))
        require(
            self.head_dim % 2 == 0,
            f"The head size is {self.head_dim}, but RoPE rotates pairs of dimensions; "
            "choose d_model and n_heads so that it is even.",
        )
        require(
            self.n_heads % self.n_kv_heads == 0,
            f"{self.n_kv_heads} KV heads do not divide the {self.n_heads} heads; "
            "choose an n_kv_heads that divides n_heads.",
        )
        require(0 <= self.dropout < 1, f"dropout is {self.dropout}; choose 0 <= dropout < 1.")
        require(0 <= self.norm_eps < math.inf, f"norm_eps is {self.norm_eps}; it must be >= 0.")
        require(0 < self.rope_theta < math.inf, f"rope_theta is {self.rope_theta}; it must be > 0.")
        require(self.init in ("minillm", "pico"), f"init is {self.init!r}; use minillm or pico.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "ModelConfig":
        """A named model, with any fields changed: `preset("demo", n_layers=2)`."""
        if name not in PRESETS:
            raise InputError(f"There is no preset {name!r}; choose one of {', '.join(PRESETS)}.")
        return ModelConfig(**PRESETS[name] | changes)

    def replace(self, **changes: Any) -> "ModelConfig":
        """A copy with some fields changed. Sizes that followed the width or the heads still do."""
        following: dict[str, Any] = {
            name: 0 for name, size in self._derived().items() if getattr(self, name) == size
        }
        return dataclasses.replace(self, **(following | changes))

    def _derived(self) -> dict[str, int]:
        return {
            "n_kv_heads": self.n_heads,
            "head_dim": self.d_model // self.n_heads,
            "ffn_dim": minillm_ffn_dim(self.d_model, 8 / 3),
        }


def minillm_ffn_dim(d_model: int, ffn_mult: float) -> int:
    return 64 * math.ceil(int(ffn_mult * d_model) / 64)


def _require_count(name: str, value: object) -> None:
    require(type(value) is int and value > 0, f"{name} is {value!r}; give a positive whole number.")
    require(value < 2**63, f"{name} is past the limit of 2**63; lower it.")  # type: ignore[operator]


def shared_fields(config: ModelConfig) -> ModelConfig:
    """Without the fields that a subclass adds, which no stored format knows."""
    return ModelConfig(**{f.name: getattr(config, f.name) for f in dataclasses.fields(ModelConfig)})


def function_differences(found: ModelConfig, expected: ModelConfig) -> list[str]:
    """The fields that make the same weights compute other logits."""
    return [
        f"{name} is {getattr(found, name)}, not {getattr(expected, name)}"
        for name in (field.name for field in dataclasses.fields(ModelConfig))
        if name not in (*FREE_TO_CHANGE, "init") and getattr(found, name) != getattr(expected, name)
    ]


def _preset(
    vocab_size: int, context_len: int, d_model: int, n_layers: int, n_heads: int, **more: Any
) -> dict[str, Any]:
    sizes = {"vocab_size": vocab_size, "context_len": context_len, "d_model": d_model}
    return sizes | {"n_layers": n_layers, "n_heads": n_heads} | more


def _pico(width: int) -> dict[str, Any]:
    untied = _preset(50304, 2048, width, 12, 12, n_kv_heads=4, tie_embeddings=False)
    return untied | {"ffn_dim": 4 * width, "init": "pico"}


# What each preset states. A size that it leaves out follows the width and the heads.
PRESETS = {
    "demo": _preset(2048, 128, 128, 4, 4),
    "minillm-12m": _preset(4096, 256, 384, 6, 6),
    "minillm-124m": _preset(50304, 1024, 768, 12, 12),
    "pico-tiny": _pico(96),
    "pico-small": _pico(384),
    "pico-medium": _pico(768),
    "pico-large": _pico(1536),
    "smollm2-135m": _preset(49152, 8192, 576, 30, 9, n_kv_heads=3, norm_eps=1e-5, rope_theta=1e5),
    "llama3-8b": _preset(128256, 8192, 4096, 32, 32, n_kv_heads=8, ffn_dim=14336)
    | {"tie_embeddings": False, "norm_eps": 1e-5, "rope_theta": 5e5},
}
