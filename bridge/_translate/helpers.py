"""What JAX and Flax lack. A port gets a copy of each of these that it uses."""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx


class DotProductAttention(nnx.Module):
    """On [batch, heads, time, dim]. A trainer may put its own kernel in `attention_fn`."""

    def __init__(self, is_causal: bool, window: int | None, scale: float | None = None) -> None:
        self.is_causal, self.window, self.scale = is_causal, window, scale
        self.attention_fn = jax.nn.dot_product_attention

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        window = (self.window - 1, 0) if self.window else None
        mixed = self.attention_fn(
            q, k, v, is_causal=self.is_causal, local_window_size=window, scale=self.scale
        )
        return mixed.swapaxes(1, 2)


class MaskedAttention(DotProductAttention):
    """Also takes dropout, a cap, values of another width, and a mask that is True or is added."""

    def __init__(
        self,
        is_causal: bool,
        window: int | None,
        dropout: float,
        rngs: nnx.Rngs,
        scale: float | None = None,
        cap: float | None = None,
    ) -> None:
        super().__init__(is_causal, window, scale)
        self.dropout, self.cap = nnx.Dropout(dropout, rngs=rngs), cap

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        drops = self.dropout.rate > 0 and not self.dropout.deterministic
        if mask is None and not drops and not self.cap and q.shape[-1] == v.shape[-1]:
            return super().__call__(q, k, v)
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        scores = self.cap * jnp.tanh(scores / self.cap) if self.cap else scores
        if mask is not None:
            scores += jnp.where(mask, 0, -jnp.inf) if mask.dtype == bool else mask
        if self.is_causal:
            behind = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
            seen = (behind >= 0) & (behind < (self.window or q.shape[2]))
            scores = jnp.where(seen, scores, -jnp.inf)
        sees_nothing = jnp.isneginf(scores).all(axis=-1, keepdims=True)
        weights = jax.nn.softmax(jnp.where(sees_nothing, 0, scores)) * ~sees_nothing
        return self.dropout(weights) @ v


class BatchNorm(nnx.BatchNorm):
    """Channels come second, and the running variance is unbiased, as in PyTorch."""

    def __init__(
        self, features: int, momentum: float, epsilon: float, affine: bool, rngs: nnx.Rngs
    ) -> None:
        super().__init__(
            features,
            axis=1,
            momentum=momentum,
            epsilon=epsilon,
            use_scale=affine,
            use_bias=affine,
            use_fast_variance=False,
            rngs=rngs,
        )

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        kept = self.momentum * self.var[...]
        y = super().__call__(x)
        if not self.use_running_average:
            self.var[...] += (self.var[...] - kept) / (x.size // x.shape[1] - 1)
        return y


class PaddedEmbed(nnx.Embed):
    """Looking up the padding's row does not train it."""

    def __init__(self, rows: int, features: int, padding_idx: int, rngs: nnx.Rngs) -> None:
        super().__init__(rows, features, rngs=rngs)
        self.padding_idx = padding_idx

    def __call__(self, ids: jax.Array) -> jax.Array:  # type: ignore[override]
        x = super().__call__(ids)
        return jnp.where((ids == self.padding_idx)[..., None], jax.lax.stop_gradient(x), x)


def frozen_where(is_frozen: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(is_frozen[..., None], jax.lax.stop_gradient(rows), rows)


def table(name: str) -> jax.Array:
    """A constant that the PyTorch module made when it was built."""
    return jnp.asarray(jnp.load(Path(__file__).with_name("tables.npz"))[name])


def norm(
    x: jax.Array, axis: int | tuple[int, ...] | None = None, keepdims: bool = False
) -> jax.Array:
    """Its gradient at 0 is 0, as in PyTorch, and not NaN."""
    squares = jnp.square(jnp.abs(x)).sum(axis, keepdims=keepdims)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def picked(x: jax.Array, index: jax.Array, axis: int, keepdims: bool = False) -> jax.Array:
    """A maximum by its place. The gradient of `max` is NaN if XLA rounds one value in two ways."""
    values = jnp.take_along_axis(x, index, axis)
    return values if keepdims else values.squeeze(axis)


def along(index: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    """The places that PyTorch's gather and scatter mean."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    return tuple(places)


def solve_triangular(a: jax.Array, b: jax.Array, lower: bool, unit_diagonal: bool) -> jax.Array:
    """Inverts ever larger blocks. Two of JAX's own solves at once can deadlock on a CPU."""
    size, places = a.shape[-1], jnp.arange(a.shape[-1])
    inverse = jnp.eye(size) / (1 if unit_diagonal else jnp.diagonal(a, 0, -2, -1)[..., None])
    others = jnp.tril(a, -1) if lower else jnp.triu(a, 1)
    with jax.default_matmul_precision("highest"):
        for level in range((size - 1).bit_length()):
            joins_two_blocks = (places[:, None] ^ places) >> level == 1
            inverse -= inverse @ jnp.where(joins_two_blocks, others, 0) @ inverse
        return inverse @ b


def place_of_cummax(x: jax.Array, axis: int) -> jax.Array:
    places = jax.lax.broadcasted_iota(int, x.shape, axis)
    return jax.lax.cummax(jnp.where(x >= jax.lax.cummax(x, axis), places, 0), axis)


def unfold(x: jax.Array, axis: int, size: int, step: int) -> jax.Array:
    starts = jnp.arange(0, x.shape[axis] - size + 1, step)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + jnp.arange(size), axis), axis + 1, -1)


def pool(
    x: jax.Array,
    start: float,
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    window: tuple[int, ...],
    strides: tuple[int, ...],
    padding: tuple[int, ...],
    ceil_mode: bool = False,
) -> jax.Array:
    """Over the last axes."""
    lead = x.ndim - len(window)
    edges = [(0, 0)] * lead
    for length, size, stride, pad in zip(x.shape[lead:], window, strides, padding, strict=True):
        more = (size - length - 2 * pad) % stride
        edges.append((pad, pad + more * (ceil_mode and more + pad < size)))
    ones = (1,) * lead
    return jax.lax.reduce_window(x, start, combine, ones + window, ones + strides, edges)


def adaptive_avg_pool(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length, bins, places = x.shape[axis], jnp.arange(size), jnp.arange(x.shape[axis])[:, None]
        inside = (places >= bins * length // size) & (places * size < (bins + 1) * length)
        x = jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ (inside / inside.sum(0)), -1, axis)
    return x


def interpolate(
    x: jax.Array, sizes: tuple[int, ...], mode: str, align_corners: bool = False
) -> jax.Array:
    """PyTorch's, whose sample points and cubic are not those of `jax.image.resize`."""
    for axis, size in enumerate(sizes, 2):
        length, places = x.shape[axis], jnp.arange(size)
        if mode == "nearest":
            x = jnp.take(x, places * length // size, axis)
            continue
        corners = places * (length - 1) / max(size - 1, 1)
        source = corners if align_corners else (places + 0.5) * length / size - 0.5
        taps = jnp.floor(source) + jnp.arange(-1, 3)[:, None]
        d = jnp.abs(taps - source)
        cubic = jnp.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
        weights = cubic if mode == "cubic" else jnp.maximum(1 - d, 0)
        near = jnp.take(jnp.moveaxis(x, axis, -1), taps.astype(int).clip(0, length - 1), -1)
        x = jnp.moveaxis((near * weights).sum(-2), -1, axis)
    return x


def lstm_cell(x: jax.Array, h: jax.Array, *state: jax.Array) -> tuple[jax.Array, ...]:
    """`x` and `h` are the input and the hidden state after their projections."""
    enter, forget, new, leave = jnp.split(x + h, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(leave) * jnp.tanh(cell), cell


def gru_cell(x: jax.Array, h: jax.Array, *state: jax.Array) -> tuple[jax.Array, ...]:
    """`x` and `h` are the input and the hidden state after their projections."""
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = jnp.split(x, 3, -1), jnp.split(h, 3, -1)
    keep = jax.nn.sigmoid(x_keep + h_keep)
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return ((1 - keep) * new + keep * state[0],)


def recurrent(
    cell: Callable[..., tuple[jax.Array, ...]],
    x: jax.Array,
    first: tuple[jax.Array, ...],
    weights: list[jax.Array],
    is_two_way: bool = False,
    batch_first: bool = False,
) -> tuple[jax.Array, ...]:
    """The last layer's outputs, and then each layer's last state."""
    x, ways, lasts = x.swapaxes(0, 1) if batch_first else x, 1 + is_two_way, []

    def run(x: jax.Array, n: int) -> jax.Array:
        w_x, w_h, b_x, b_h = weights[4 * n : 4 * n + 4]

        def step(state: tuple[jax.Array, ...], x: jax.Array) -> tuple[tuple, jax.Array]:
            state = cell(x, state[0] @ w_h.T + b_h, *state)
            return state, state[0]

        start = tuple(state[n] for state in first)
        last, outputs = jax.lax.scan(step, start, x @ w_x.T + b_x, reverse=n % ways == 1)
        lasts.append(last)
        return outputs

    for layer in range(0, len(weights) // 4, ways):
        x = jnp.concatenate([run(x, layer + way) for way in range(ways)], axis=-1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*lasts, strict=True))
