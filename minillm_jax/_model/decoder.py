"""The decoder: an embedding, the blocks, a norm and a head."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from minillm_jax import _ops as ops
from minillm_jax._errors import require
from minillm_jax._limits import require_on_devices
from minillm_jax._model.binding import Bindable, Binding, bind
from minillm_jax._model.cache import KVCache, OpenCache, cache_bytes, is_stale_after
from minillm_jax._model.config import ModelConfig, Precision, shared_fields
from minillm_jax._model.context import Context
from minillm_jax._model.initial import Draw
from minillm_jax._model.protocol import summed_loss
from minillm_jax._model.pure import Portable, Split, for_inference, portable, write_back
from minillm_jax._model.rope import Rope
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._model.skeleton import Arrays, check_shapes, named_leaves, shapes_of, stored_name
from minillm_jax._model.stack import through_blocks
from minillm_jax._model.tokens import Tokens, check_length, checked_tokens
from minillm_jax._model.traced import refuse_rounded_integers
from minillm_jax._ops.chunked_loss import Head
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import shares_of_mean
from minillm_jax._ops.visibility import capped
from minillm_jax.layers import _AS_WRITTEN, Attention, Block, Hidden, Linear, RMSNorm, _times

T = TypeVar("T")
Logits = Float[Array, "batch time vocab"]

BLANK: Mapping[str, Any] = {}
"""As `weights`, it leaves a `Draw` in the place of each."""
BUILT_INTO_LAYERS = (
    *("norm_eps", "norm_place", "norm_offset", "windows", "activation", "residual_scale"),
    *("attention_scale", "attention_cap", "qkv_bias", "qk_norm", "qk_norm_across_heads"),
    *("d_model", "n_heads", "n_kv_heads", "head_dim", "ffn_dim"),
)


class Options(TypedDict, total=False):
    precision: Precision | None
    """"mixed" is PyTorch's autocast. By default "bfloat16" for such weights, else "float32"."""
    dropout_key: PRNGKeyArray | None
    """Dropout applies only when there is one."""
    positions: Tokens | None
    """For RoPE. By default each example counts its own tokens from 0."""
    attention_mask: Tokens | None
    """1 on tokens and 0 on padding, which no token attends to."""
    segments: Tokens | None
    """Numbers the examples that are packed in a row. Each attends only to itself."""


class Decoder(Bindable):
    """A Llama-style decoder. Give `rngs` for fresh weights, or `weights` by their stored names.

    `__call__` is `unembed(hidden_states(tokens))`, and `hidden_states` begins with `embed_tokens`.
    Override any of them, or swap any layer: the loss, the cache and the trainer all follow.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        weights: Mapping[str, Array | np.ndarray] | None = None,
    ) -> None:
        require((rngs is None) != (weights is None), "Give Decoder either rngs= or weights=.")
        table, axes = (config.vocab_size, config.d_model), ("vocab", "model")
        spread = 1.0 if config.init == "pico" else 0.02
        self.config = config
        self.embed = Draw(table, "normal", spread).parameter(axes, None)
        self.layers = nnx.List(Block(config, rngs=None, layer=n) for n in range(config.n_layers))
        self.norm = RMSNorm(config, rngs=None)
        head = None if config.tie_embeddings else Draw.matrix(config, table).parameter(axes, None)
        self.head = nnx.data(head)
        key = None if rngs is None else rngs.params()
        if weights is not BLANK:
            _fill(declared_weights(self), key, weights)
        if key is not None and not isinstance(key, jax.core.Tracer):
            _DRAWN_WITH[id(self)] = key
            weakref.finalize(self, _DRAWN_WITH.pop, id(self), None)

    def __call__(self, tokens: Tokens, **options: Unpack[Options]) -> Logits:
        """float32 logits."""
        return self._compiled(_logits, options, self._checked(tokens))

    @jax.named_scope("embedding")
    def embed_tokens(self, tokens: Tokens) -> Hidden:
        if isinstance(self.embed, nnx.Module):
            x = self.embed(tokens)
        else:
            x = ops.embed(self._execution(), self.embed[...], tokens)
        if self.config.embedding_scale != 1:  # A narrow table must not round a wider stream.
            x = x.astype(jnp.promote_types(x.dtype, self._execution().residual_dtype))
        return _times(x, self.config.embedding_scale)

    def hidden_states(self, tokens: Tokens, **options: Unpack[Options]) -> Hidden:
        """The residual stream after the last block and the final norm."""
        return self._compiled(_hidden_states, options, self._checked(tokens))

    def unembed(self, hidden: Hidden) -> Logits:
        if isinstance(self.head, nnx.Module):
            logits = self.head(hidden).astype(jnp.float32)
        else:
            rows = hidden.reshape(-1, hidden.shape[-1])
            logits = ops.linear(self._execution(), rows, self._head_matrix(), out=jnp.float32)
            logits = logits.reshape(*hidden.shape[:-1], -1)
        return capped(_times(logits, 1 / self.config.logit_divisor), self.config.logit_cap)

    def hidden_and_head(self, tokens: Tokens) -> tuple[Hidden, Head] | None:
        """The two factors of the logits, from which a loss can take them a chunk at a time."""
        return None if self.config.logit_cap else self._under_the_cap(tokens)

    def _under_the_cap(self, tokens: Tokens) -> tuple[Hidden, Head] | None:
        if isinstance(self.head, nnx.Module):
            return None
        hidden = self.hidden_states(tokens)
        return _times(hidden, 1 / self.config.logit_divisor), self._head_matrix()

    def loss(
        self,
        tokens: Tokens,
        targets: Tokens,
        mask: Float[Array | np.ndarray, "batch time"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, ""]:
        """sum(loss * mask) / max(sum(mask), 1). A target of -100 adds 0, but still counts."""
        tokens = self._checked(tokens)
        targets = checked_tokens(targets, self.config.vocab_size, targets=True)
        shares = shares_of_mean(jnp.ones(tokens.shape) if mask is None else jnp.asarray(mask))
        require(
            tokens.shape == targets.shape == shares.shape,
            f"Tokens {tokens.shape}, targets {targets.shape} and mask {shares.shape} "
            "must have the same shape.",
        )
        return self._compiled(summed_loss, options, tokens, targets, shares)

    def new_cache(
        self, batch_size: int, capacity: int, *, precision: Precision | None = None
    ) -> KVCache:
        """Room for `capacity` tokens a row, to be filled by `extend`."""
        require(min(batch_size, capacity) > 0, "A cache needs a positive batch size and capacity.")
        check_length(capacity, self.config.context_len)
        needed = cache_bytes(self.config, batch_size * capacity, self._execution(precision))
        require_on_devices(
            needed, f"A cache of {batch_size:,} x {capacity:,} tokens", "make it smaller"
        )
        from minillm_jax._model.probes import require_cache_works  # It knows this class.

        cache = _empty_cache(portable(self), batch_size, capacity, self._execution(precision))
        works = require_cache_works(self, capacity)
        return cache._replace(length=jnp.where(works, cache.length, capacity + 1))  # Gives NaN.

    def extend(
        self, tokens: Tokens, cache: KVCache, *, precision: Precision | None = None
    ) -> tuple[Logits, KVCache]:
        """The logits of `tokens` read after what the cache holds, and a cache that holds both."""
        tokens = self._checked(tokens)
        batch, time = tokens.shape
        require(
            batch == len(cache.padding), f"The cache has {len(cache.padding)} rows, not {batch}."
        )
        needed = time + (0 if isinstance(cache.length, jax.core.Tracer) else int(cache.length))
        require(
            needed <= cache.capacity,
            f"{needed} tokens do not fit a cache of {cache.capacity}; make it with more capacity.",
        )
        stale = is_stale_after(cache, time, point := turning_point(self.config.rope_scaling))
        require(
            isinstance(stale, jax.core.Tracer) or not stale,
            f"Past {point} tokens, longrope turns the earlier ones at other rates too; read them "
            "all again into a new cache.",
        )
        run = ops.with_fast_forms(self._execution(precision))
        result, changed = _extend(portable(self), tokens, cache, run)
        write_back(self, changed)
        return result

    def weights(self) -> Arrays:
        """Every parameter under its stored name."""
        found = {name: x for name, held, x in named_leaves(self) if isinstance(held, nnx.Param)}
        usual = declared_weights(blank_decoder(shared_fields(self.config)))
        return {name: found[name] for name in usual if name in found} | found

    def num_params(self, non_embedding: bool = True) -> int:
        """As mini-llm counts: a tied head once, and by default without the embedding."""
        sizes = {name: np.size(weight) for name, weight in self.weights().items()}
        return sum(sizes.values()) - non_embedding * sizes.get("embed", 0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and "layers" in vars(self):  # Layers that followed the old one go on.
            fixed = [x for x in BUILT_INTO_LAYERS if getattr(self.config, x) != getattr(value, x)]
            if value.n_layers not in (self.config.n_layers, len(self.layers)):
                fixed.append("n_layers")
            if value.tie_embeddings not in (self.config.tie_embeddings, self.head is None):
                fixed.append("tie_embeddings")
            require(
                not fixed,
                f"The layers are built, and a new config cannot change their "
                f"{' and '.join(fixed)}; use Decoder(config, weights=model.weights()).",
            )
            layers = range(min(self.config.n_layers, value.n_layers))
            ropes = {Rope.of(self.config, n): Rope.of(value, n) for n in layers}
            for _, part in nnx.iter_modules(self.layers):
                if isinstance(part, Attention | Block) and part.dropout == self.config.dropout:
                    part.dropout = value.dropout
                if isinstance(part, Attention):
                    part.rope = ropes.get(part.rope, part.rope)
        super().__setattr__(name, value)

    def _head_matrix(self) -> Head:
        matrix = self.embed if self.head is None else self.head
        require(isinstance(matrix, nnx.Variable), "With embed swapped, set a head of its own too.")
        return matrix[...]

    def _checked(self, tokens: Tokens) -> Tokens:
        return checked_tokens(tokens, self.config.vocab_size, self.config.context_len)

    def _execution(self, precision: Precision | None = None) -> Execution:
        dtype = getattr(self.embed, "dtype", None)
        run = self._binding.run if self._binding else Execution.natural_for(dtype)
        return dataclasses.replace(run, precision=precision) if precision else run

    def _compiled(self, function: Callable[..., T], options: Options, *arrays: Any) -> T:
        """`function` of this model bound to the options, as one program."""
        given: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        for name in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"A Decoder takes no argument {name!r}.")
        if self._binding and not given:  # Whoever bound it is tracing it.
            return function(self, *arrays)
        run = self._execution(given.pop("precision", None))
        given = {name: jnp.asarray(value) for name, value in given.items()}
        result, changed = _bound_call(portable(self), function, run, given, arrays)
        write_back(self, changed)
        return result


AS_WRITTEN: dict[Any, dict[str, Any]] = _AS_WRITTEN | {Decoder: dict(vars(Decoder))}
_DRAWN_WITH: dict[int, PRNGKeyArray] = {}


@functools.lru_cache(32)
def blank_decoder(config: ModelConfig) -> Decoder:
    """One that is shared, so only to be looked at."""
    return Decoder(config, weights=BLANK)


def has_fresh_weights(model: Decoder) -> bool:
    """Whether its embedding, or if that is swapped its next matrix, is still as `rngs` drew it.

    Of a copy, nothing is known.
    """
    key, weights = _DRAWN_WITH.get(id(model)), model.weights()
    blanks = declared_weights(blank_decoder(shared_fields(model.config))).items()
    for index, (name, blank) in enumerate(blanks if key is not None else ()):
        if blank.shape[1:] and getattr(weights.get(name), "shape", None) == blank.shape:
            drawn = blank.get_value().sample(key, index)
            return bool(jnp.allclose(weights[name], drawn, rtol=1e-2, atol=1e-7))  # It may be cast.
    return False


def _hidden_states(model: Decoder, tokens: Tokens) -> Hidden:
    binding = model._binding
    assert binding is not None
    binding.require_fits(tokens.shape)
    x = binding.run.shard(model.embed_tokens(tokens).astype(binding.run.residual_dtype), "batch")
    if binding.recorded is not None:
        binding.recorded["hidden_states"].append(x)
    context = Context(binding, tokens.shape[1], Rope.of(model.config))
    x = through_blocks(list(model.layers), x, context, binding)
    if binding.cache:  # A write past the end would land on earlier slots: plausible, and wrong.
        point = turning_point(model.config.rope_scaling)
        stale = is_stale_after(binding.cache.before, tokens.shape[1], point)
        x = jnp.where(binding.cache.fits & ~jnp.asarray(stale), x, jnp.nan)
    return model.norm(x)


def _logits(model: Decoder, tokens: Tokens) -> Logits:
    return model.unembed(model.hidden_states(tokens))


@jax.jit(static_argnames=("function", "run"))
def _bound_call(
    model: Portable,
    function: Callable[..., T],
    run: Execution,
    given: Arrays,
    arrays: tuple[Any, ...],
) -> tuple[T, nnx.FlatState]:
    def call(copy: Decoder) -> T:
        binding = dataclasses.replace(copy._binding or Binding(run), run=run, **given)  # type: ignore[arg-type]
        return function(bind(copy, binding), *arrays)

    split = Split.of(model)
    with run.as_default():
        trace = jax.make_jaxpr(lambda: split.call(call)[0])
        refuse_rounded_integers(split.module(), run, lambda: trace().jaxpr)
        return split.call(call)


@jax.jit(static_argnames="run")
def _extend(
    model: Portable, tokens: Tokens, cache: KVCache, run: Execution
) -> tuple[tuple[Logits, KVCache], nnx.FlatState]:
    opened = OpenCache(cache, cache.capacity, tokens.shape[1])
    with run.as_default():
        logits, changed = Split.of(model).call(
            lambda copy: bind(copy, Binding(run, cache=opened))(tokens)
        )
    return (logits, opened.close()), changed


@jax.jit(static_argnames=("batch", "capacity", "run"))
def _empty_cache(model: Portable, batch: int, capacity: int, run: Execution) -> KVCache:
    def after_one_token() -> KVCache:
        cache = OpenCache.empty(jnp.zeros(batch, jnp.int32), capacity, 1)
        bind(for_inference(model), Binding(run, cache=cache))(jnp.zeros((batch, 1), jnp.int32))
        return cache.close()

    return jax.tree.map(jnp.zeros_like, jax.eval_shape(after_one_token))


def declared_weights(blank: Decoder) -> dict[str, nnx.Param]:
    """By stored name, in the order in which a seed numbers them."""

    def walk(module: nnx.Module, path: tuple[str, ...]) -> Iterator[tuple[str, nnx.Param]]:
        for name, part in vars(module).items():
            if isinstance(part, nnx.Param):
                yield stored_name((*path, name), isinstance(module, Linear | RMSNorm)), part
            elif isinstance(part, Block):  # A seed counts a block's optional vectors last.
                yield from sorted(walk(part, (*path, name)), key=lambda w: w[0].endswith(optional))
            elif isinstance(part, nnx.Module):
                yield from walk(part, (*path, name))

    optional = ("_bias", ".q_norm", ".k_norm")
    own = ("embed", "layers", "norm", "head")
    return {name: weight for name, weight in walk(blank, ()) if name.split(".")[0] in own}


def _fill(
    blanks: Mapping[str, nnx.Param], key: PRNGKeyArray | None, weights: Mapping[str, Any] | None
) -> None:
    if weights is not None:
        check_shapes(shapes_of(weights), shapes_of(blanks), "weights")
    else:
        count = sum(math.prod(blank.shape) for blank in blanks.values())
        if not isinstance(jnp.zeros(()), jax.core.Tracer):  # Under eval_shape, it takes none.
            require_on_devices(
                4 * count, f"A model of {count:,} parameters", "choose a smaller one"
            )
    for index, (name, parameter) in enumerate(blanks.items()):
        value = parameter.get_value() if weights is None else weights[name]
        if isinstance(value, Draw) and key is not None:
            value = value.sample(key, index)
        # On a CPU, JAX would otherwise share the caller's buffer and change when it does.
        parameter.set_value(jnp.asarray(value.copy()) if isinstance(value, np.ndarray) else value)
