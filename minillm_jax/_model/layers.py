"""One transformer block and its parts.

Each part builds itself from a config and `rngs`. With `rngs=None` it is abstract, as after
`nnx.eval_shape`: its weights have shapes and no values. An optional part is assigned as
`nnx.data(part or None)`, so that Flax lets a module take the place of None later. `_execution` is
set by `set_context`, on a copy of the model.

Matrices are (out, in), as in PyTorch. Within a query or key head, RoPE pairs row i with row
i + head_dim / 2, because halves are contiguous and so cheaper to rotate than (even, odd) pairs.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, PRNGKeyArray

from minillm_jax import _ops as ops
from minillm_jax._base.errors import require
from minillm_jax._base.types import Shape
from minillm_jax._model.config import ModelConfig, layer_windows, layers_with_rope
from minillm_jax._model.context import Context
from minillm_jax._model.rope import Rope
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.experts import Chosen, Experts, Shares, mixture
from minillm_jax._ops.sharding import Axes

Hidden = Float[Array, "batch time d_model"]
Heads = Float[Array, "batch time heads dim"]


class Block(nnx.Module):
    """Attention and then the feed-forward layer, each added to the residual stream.

    Where the config's layers differ in their window or their RoPE, `layer` says which this is.
    """

    def __init__(
        self, config: ModelConfig, *, rngs: nnx.Rngs | None, layer: int | None = None
    ) -> None:
        def norm(place: str) -> RMSNorm | None:
            is_here = config.norm_place in (place, "both")
            return nnx.data(RMSNorm(config, rngs=rngs) if is_here else None)

        self.dropout, self.residual_scale = config.dropout, config.residual_scale
        self.attention_norm = norm("before")
        self.attention = Attention(config, rngs=rngs, layer=layer)
        self.attention_post_norm = norm("after")
        self.ffn_norm = norm("before")
        self.ffn = (MixtureOfExperts if config.n_experts else SwiGLU)(config, rngs=rngs)
        self.ffn_post_norm = norm("after")

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        attended = self.attention(_normed(self.attention_norm, x), context.at(0))
        x = self._add_branch(x, _normed(self.attention_post_norm, attended), context.at(1))
        fed = self.ffn(_normed(self.ffn_norm, x))
        return self._add_branch(x, _normed(self.ffn_post_norm, fed), context.at(2))

    def _add_branch(self, x: Hidden, branch: Hidden, context: Context) -> Hidden:
        return x + context.dropout(times(branch, self.residual_scale), self.dropout).astype(x.dtype)


class Attention(nnx.Module):
    """Causal grouped-query attention. With a `window`, a token sees that many, itself included.

    `layer` is as in `Block`.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None,
        window: int | None = None,
        layer: int | None = None,
    ) -> None:
        layer = _checked_layer(config, layer)
        self.rope, self.dropout = Rope.of(config, layer), config.dropout
        self.window = (layer_windows(config)[layer] or None) if window is None else window
        self.scale, self.cap = config.attention_scale, config.attention_cap
        width, dim = config.d_model, config.head_dim

        def to_heads(count: int) -> Linear:
            axes = ("heads", "model")
            return Linear(config, width, count * dim, rngs=rngs, axes=axes, bias=config.qkv_bias)

        def norm(count: int) -> RMSNorm | None:
            size = count * dim if config.qk_norm_across_heads else dim
            return nnx.data(RMSNorm(config, size, rngs=rngs) if config.qk_norm else None)

        # Fused, these would take more memory on a TPU and lose their gradients' reduce-scatter.
        self.q = to_heads(config.n_heads)
        self.k = to_heads(config.n_kv_heads)
        self.v = to_heads(config.n_kv_heads)
        self.out = Linear(
            config, config.n_heads * dim, width, rngs=rngs, axes=("model", "heads"), residual=True
        )
        self.q_norm, self.k_norm = norm(config.n_heads), norm(config.n_kv_heads)
        self.norms_across_heads = config.qk_norm_across_heads

    @jax.named_scope("attention")
    def __call__(self, x: Hidden, context: Context) -> Hidden:
        by_head = (*x.shape[:2], -1, self.rope.head_dim)
        x = _shared_input(x, self.q, self.k, self.v)
        q, k, v = (project(x).reshape(by_head) for project in (self.q, self.k, self.v))
        q, k = self._qk_normed(self.q_norm, q), self._qk_normed(self.k_norm, k)
        q, k = context.rotate(q, self.rope), context.rotate(k, self.rope)
        mixed = context.attend(
            q, k, v, window=self.window, dropout=self.dropout, scale=self.scale, cap=self.cap
        )
        return self.out(mixed.reshape(*x.shape[:2], -1))

    def _qk_normed(self, norm: "RMSNorm | None", x: Heads) -> Heads:
        vectors = x.reshape(*x.shape[:2], -1) if self.norms_across_heads else x
        return _normed(norm, vectors).reshape(x.shape)


class SwiGLU(nnx.Module):
    """The feed-forward layer: down(activation(gate(x)) * up(x))."""

    _execution: Execution | None = None

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs | None) -> None:
        width, inner, self.activation = config.d_model, config.ffn_dim, config.activation
        self.gate = Linear(config, width, inner, rngs=rngs, axes=("ffn", "model"))
        self.up = Linear(config, width, inner, rngs=rngs, axes=("ffn", "model"))
        self.down = Linear(config, inner, width, rngs=rngs, axes=("model", "ffn"), residual=True)

    @jax.named_scope("ffn")
    def __call__(self, x: Hidden) -> Hidden:
        x, execution = _shared_input(x, self.gate, self.up), self._execution or Execution()
        return self.down(ops.gated(execution, self.activation, self.gate(x), self.up(x)))


class MixtureOfExperts(nnx.Module):
    """`n_experts` SwiGLUs, of which a router chooses a few for each token. No token is dropped.

    `gate`, `up` and `down` stack the experts' matrices. `train` adds the load-balancing loss of
    every such layer in a model to whichever loss it is given.
    """

    _execution: Execution | None = None

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs | None) -> None:
        require(
            config.n_experts, "Give the layer a config with experts: config.replace(n_experts=8)."
        )
        count, width, inner = config.n_experts, config.d_model, config.ffn_dim
        self.activation, self.aux_loss_coef = config.activation, config.router_aux_loss_coef
        self.per_token, self.norm_topk_prob = config.experts_per_token, config.norm_topk_prob
        self.router = matrix(config, (count, width), (None, "model"), rngs)
        self.gate = matrix(config, (count, inner, width), (None, "ffn", "model"), rngs)
        self.up = matrix(config, (count, inner, width), (None, "ffn", "model"), rngs)
        self.down = matrix(
            config, (count, width, inner), (None, "model", "ffn"), rngs, residual=True
        )

    @jax.named_scope("ffn")
    def __call__(self, x: Hidden) -> Hidden:
        execution = self._execution or Execution.natural_for(self.router.dtype)
        rows = x.reshape(-1, x.shape[-1])
        logits = ops.linear(execution, rows, self.router[...], (None, "model"), out=jnp.float32)
        chosen, shares = self.route(logits)
        if (routes := getattr(self, "routes", None)) is not None:  # See `routing.py`.
            routes.set_value((*routes.get_value(), (jax.nn.softmax(logits), chosen)))
        experts = Experts(self.gate[...], self.up[...], self.down[...])
        return mixture(execution, self.activation, rows, chosen, shares, experts).reshape(x.shape)

    def route(self, logits: Float[Array, "tokens experts"]) -> tuple[Chosen, Shares]:
        """Each token's experts, and the share that each has in its output."""
        chosen = jax.lax.top_k(logits, self.per_token)[1]
        # Kept with the experts' outputs, whose order follows from it. A near tie could fall the
        # other way when it is computed again.
        chosen = checkpoint_name(chosen, "projection")
        shares = jnp.take_along_axis(jax.nn.softmax(logits), chosen, axis=-1)
        return chosen, shares / shares.sum(-1, keepdims=True) if self.norm_topk_prob else shares


class RMSNorm(nnx.Module):
    """RMSNorm that casts back before it scales, as the originals do and `nnx.RMSNorm` does not."""

    _execution: Execution | None = None

    def __init__(
        self, config: ModelConfig, dim: int | None = None, *, rngs: nnx.Rngs | None
    ) -> None:
        self.weight = vector(dim or config.d_model, 0.0 if config.norm_offset else 1.0, rngs)
        self.eps, self.offset = config.norm_eps, config.norm_offset

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*rest dim"]) -> Float[Array, "*rest dim"]:
        weight = self.weight[...]
        if self.offset:  # In bfloat16, 1 + weight would lose most of a small weight.
            wide, scale = x.astype(jnp.float32), 1 + weight.astype(jnp.float32)
            return ops.plain.rms_norm(wide, scale, self.eps).astype(x.dtype)
        return ops.rms_norm(self._execution or Execution(), x, weight, self.eps)


class Linear(nnx.Module):
    """A projection in the precision of the model that holds it.

    `axes` are the logical axes of its (out, in) matrix. A `residual` one writes to the residual
    stream, and mini-llm draws it smaller.
    """

    _execution: Execution | None = None

    def __init__(
        self,
        config: ModelConfig,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs | None,
        axes: Axes | None = None,
        bias: bool = False,
        residual: bool = False,
    ) -> None:
        self.weight = matrix(config, (out_dim, in_dim), axes, rngs, residual=residual)
        self.bias = nnx.data(vector(out_dim, 0.0, rngs) if bias else None)

    def __call__(self, x: Float[Array, "*rest in"]) -> Float[Array, "*rest out"]:
        execution = self._execution or Execution.natural_for(self.weight.dtype)
        axes = self.weight.get_metadata("axes", None)
        y = ops.linear(execution, x.reshape(-1, x.shape[-1]), self.weight[...], axes)
        y = checkpoint_name(y, "projection").reshape(*x.shape[:-1], -1)
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)


def matrix(
    config: ModelConfig,
    shape: Shape,
    axes: Axes | None,
    rngs: nnx.Rngs | None,
    *,
    residual: bool = False,
    table: bool = False,
) -> nnx.Param:
    """A random matrix, drawn as the original that `config.init` names draws it."""
    if rngs is None:
        value = jax.ShapeDtypeStruct(shape, jnp.float32)
    elif config.init == "minillm":
        depth = math.sqrt(2 * config.n_layers) if residual else 1
        value = _normal(rngs.params(), shape, 0.02 / depth)
    elif table:
        value = _normal(rngs.params(), shape, 1.0)
    else:
        value = _uniform(rngs.params(), shape, shape[-1] ** -0.5)
    return nnx.Param(value, axes=axes)


def vector(size: int, value: float, rngs: nnx.Rngs | None) -> nnx.Param:
    """A vector that starts at one value, and is whole on every device."""
    abstract = jax.ShapeDtypeStruct((size,), jnp.float32)
    array = abstract if rngs is None else jnp.full(size, value, jnp.float32)
    return nnx.Param(array, axes=(None,))


def times(x: Float[Array, "*shape"], factor: float) -> Float[Array, "*shape"]:
    return x if factor == 1 else x * factor


@jax.jit(static_argnums=(1, 2))
def _normal(key: PRNGKeyArray, shape: Shape, deviation: float) -> Array:
    return deviation * jax.random.normal(key, shape, jnp.float32)


@jax.jit(static_argnums=(1, 2))
def _uniform(key: PRNGKeyArray, shape: Shape, bound: float) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def _normed(norm: RMSNorm | None, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return x if norm is None else norm(x)


def _checked_layer(config: ModelConfig, layer: int | None) -> int:
    alike = len({*zip(layer_windows(config), layers_with_rope(config), strict=True)}) == 1
    require(
        alike if layer is None else layer in range(config.n_layers),
        f"The config's layers may differ, so give layer= from 0 to {config.n_layers - 1}.",
    )
    return layer or 0


def _shared_input(x: Hidden, *projections: Linear) -> Hidden:
    """On a GPU, rounds an input once for all its projections. Any `Linear` may take the result."""
    is_stock = all(type(one) is Linear for one in projections)
    return ops.shared_input(projections[0]._execution or Execution(), x) if is_stock else x


AS_WRITTEN = {
    kind: dict(vars(kind)) for kind in (Attention, Block, Linear, MixtureOfExperts, RMSNorm, SwiGLU)
}
"""Each class's methods as they are here, to tell a patched class from the stock one."""
