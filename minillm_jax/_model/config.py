"""The shape of a model, and the named presets."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from minillm_jax._base.errors import InputError, require
from minillm_jax._base.limits import require_within
from minillm_jax._base.types import Activation
from minillm_jax._model.rope_scaling import RopeScaling

NormPlace = Literal["before", "after", "both"]
T = TypeVar("T")

DERIVED = ("n_kv_heads", "head_dim", "ffn_dim")
"""The sizes that follow the others when they are given as 0."""
FREE_TO_CHANGE = ("dropout", "context_len", "router_aux_loss_coef")
"""The fields that a run may set anew for trained weights, which still compute the same logits."""
POSITIVE = (
    *("rope_theta", "window_rope_theta", "attention_scale", "attention_cap", "logit_cap"),
    *("embedding_scale", "residual_scale", "logit_divisor"),
)
"""The fields that must be above 0, unless they are None."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that decides which function a set of weights computes.

    Each field is also a flag of `minillm train`, and the text below it is that flag's help.
    """

    vocab_size: int
    """Rows of the embedding, and the size of a tokenizer that is trained for the model."""
    context_len: int
    """The longest sequence that the model takes."""
    d_model: int
    """The hidden size."""
    n_layers: int
    """The number of transformer blocks."""
    n_heads: int
    """The number of query heads."""
    n_kv_heads: int = 0
    """The number of key and value heads. 0 stands for n_heads."""
    head_dim: int = 0
    """The size of one head. 0 stands for d_model / n_heads."""
    ffn_dim: int = 0
    """The inner size of the feed-forward layer. 0 stands for 8/3 of d_model, rounded up to 64."""
    tie_embeddings: bool = True
    """Use the embedding matrix as the output head."""
    norm_eps: float = 1e-6
    """RMSNorm's epsilon."""
    rope_theta: float = 10_000.0
    """RoPE's base."""
    rope_scaling: RopeScaling | None = None
    """Slows RoPE for a longer context. As a flag, its fields, such as kind=linear factor=4."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections, as in Qwen2."""
    qk_norm: bool = False
    """An RMSNorm on each query and key head before RoPE, as in Qwen3."""
    dropout: float = 0.0
    """Dropout on attention probabilities and both residual branches."""
    init: Literal["minillm", "pico"] = dataclasses.field(default="minillm", compare=False)
    """Whose way of drawing fresh weights to follow."""

    windows: tuple[int, ...] = ()
    """How many tokens each layer sees, or 0 for all. The pattern repeats, so 512 0 alternates."""
    rope_layers: tuple[bool, ...] = ()
    """Which layers have RoPE, as a pattern that repeats. By default, all."""
    window_rope_theta: float | None = None
    """RoPE's base in the layers that have a window, which then take no scaling."""
    rope_dim: int = 0
    """How many of a head's first dimensions RoPE rotates. 0 stands for all."""
    qk_norm_across_heads: bool = False
    """qk_norm takes all the heads as one vector, as in OLMo 2."""
    norm_place: NormPlace = "before"
    """Whether a block normalises what goes into each branch, what comes out of it, or both."""
    norm_offset: bool = False
    """Norms scale by 1 + weight, in float32, as in Gemma."""
    activation: Activation = "silu"
    """The activation of the feed-forward layer's gate."""
    attention_scale: float | None = None
    """Multiplies the attention scores, in place of 1 / sqrt(head_dim)."""
    attention_cap: float | None = None
    """Soft-caps the scaled attention scores to cap * tanh(score / cap)."""
    embedding_scale: float = 1.0
    """Multiplies the embeddings."""
    residual_scale: float = 1.0
    """Multiplies each branch's output."""
    logit_divisor: float = 1.0
    """Divides the logits."""
    logit_cap: float | None = None
    """Soft-caps the logits, after the divisor."""

    n_experts: int = 0
    """Makes each feed-forward layer a mixture of so many experts, each ffn_dim wide. 0 is dense."""
    experts_per_token: int = 2
    """How many of the experts each token goes through."""
    norm_topk_prob: bool = True
    """Scale the chosen experts' probabilities to a sum of 1, as Mixtral does."""
    router_aux_loss_coef: float = 0.01
    """The weight in training of the loss that evens out the experts' loads."""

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
        require(self.init in ("minillm", "pico"), f"init is {self.init!r}; use minillm or pico.")
        for name in POSITIVE:
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} is {value}; it must be > 0.")
        self._check_options()
        self._check_experts()

    def _check_options(self) -> None:
        for name, kind in (("windows", int), ("rope_layers", bool)):
            pattern = getattr(self, name)
            require(
                isinstance(pattern, tuple | list)
                and all(type(one) is kind and one >= 0 for one in pattern),
                f"{name} is {pattern!r}; give a pattern such as {(kind(512), kind(0))}.",
            )
            object.__setattr__(self, name, tuple(pattern))
        for name, choices in (("activation", Activation), ("norm_place", NormPlace)):
            value, names = getattr(self, name), get_args(choices)
            require(value in names, f"{name} is {value!r}; choose {', '.join(names)}.")
        require(
            self.rope_dim in range(0, self.head_dim + 1, 2),
            f"rope_dim is {self.rope_dim}; give an even number up to head_dim, {self.head_dim}.",
        )
        require(
            self.qk_norm or not self.qk_norm_across_heads, "qk_norm_across_heads needs qk_norm."
        )
        if self.rope_scaling:
            self.rope_scaling._require_fits((self.rope_dim or self.head_dim) // 2, self.rope_theta)

    def _check_experts(self) -> None:
        _require_count("experts_per_token", self.experts_per_token)
        if self.n_experts != 0:
            _require_count("n_experts", self.n_experts)
            require_within("n_experts", self.n_experts)
            require(
                self.experts_per_token <= self.n_experts,
                f"experts_per_token is {self.experts_per_token}, but n_experts only "
                f"{self.n_experts}.",
            )
        weight = self.router_aux_loss_coef
        require(0 <= weight < math.inf, f"router_aux_loss_coef is {weight}; it must be >= 0.")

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
    """The config without the fields that a subclass adds, which no stored format knows."""
    return ModelConfig(**{f.name: getattr(config, f.name) for f in dataclasses.fields(ModelConfig)})


def layer_windows(config: ModelConfig) -> tuple[int, ...]:
    return _repeated(config.windows or (0,), config.n_layers)


def layers_with_rope(config: ModelConfig) -> tuple[bool, ...]:
    return _repeated(config.rope_layers or (True,), config.n_layers)


def shortest_pattern(layers: Sequence[T], usual: T) -> tuple[T, ...]:
    """The shortest pattern that repeats to these layers. Empty if they are all `usual`."""
    if all(one == usual for one in layers):
        return ()
    starts = (tuple(layers[: end + 1]) for end in range(len(layers)))
    return next(start for start in starts if _repeated(start, len(layers)) == tuple(layers))


def _repeated(pattern: tuple[T, ...], count: int) -> tuple[T, ...]:
    return tuple(itertools.islice(itertools.cycle(pattern), count))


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
