"""What can be told of any module, ours or not, before it runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._base.types import Precision
from minillm_jax._base.user_code import described
from minillm_jax._model.autocast import refuse_rounded_integers
from minillm_jax._model.calls import execution_of, for_inference
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder, differences
from minillm_jax._model.foreign import attentions_of
from minillm_jax._model.layers import Linear
from minillm_jax._model.logits import inference_logits, logits_of, overrides
from minillm_jax._model.skeleton import Skeleton, require_module
from minillm_jax._ops import with_fast_forms
from minillm_jax._ops.execution import Execution


def what_differs(module: nnx.Module) -> str | None:
    """How a module differs from the stock decoder, for messages and a run's record."""
    require_module(module)
    if not isinstance(module, Decoder):
        return f"{type(module).__name__}, which is not a Decoder"
    found = differences(module)
    return f"{type(module).__name__} ({some_of(found, 3)})" if found else None


def has_own_loop(module: nnx.Module) -> bool:
    decoder = decoder_in(module)
    return decoder is not None and overrides(decoder, Decoder, "apply_blocks")


def decoder_in(module: nnx.Module) -> Decoder | None:
    """The module itself, or the first `Decoder` that it wraps."""
    require_module(module)
    if isinstance(module, Decoder):
        return module
    return next((part for _, part in nnx.iter_modules(module) if isinstance(part, Decoder)), None)


def decoder_config(module: nnx.Module) -> ModelConfig | None:
    return None if (decoder := decoder_in(module)) is None else decoder.config


def context_len(module: nnx.Module) -> int | None:
    return None if (config := decoder_config(module)) is None else config.context_len


def has_our_layers(module: nnx.Module) -> bool:
    return any(isinstance(part, Decoder | Linear) for _, part in nnx.iter_modules(module))


def require_reaches(module: nnx.Module, setting: str, reaches: object) -> None:
    require(
        reaches,
        f"{setting} acts through our layers, so it cannot reach {type(module).__name__}; leave it "
        "out, and set that in the module itself.",
    )


def execution_for(module: nnx.Module, precision: Precision | None) -> Execution:
    """The fastest execution for a pass of which no derivative is taken."""
    if (decoder := decoder_in(module)) is not None:
        execution = execution_of(decoder, precision).unrolled()
    else:
        reaches = precision != "bfloat16" or has_our_layers(module)
        require_reaches(module, "precision bfloat16", reaches)
        execution = Execution(precision or "float32")
    execution = dataclasses.replace(execution, custom_vjp=True)
    has_forms = has_our_layers(module) or attentions_of(module)
    return with_fast_forms(execution) if has_forms else execution


def traced_logits(
    module: nnx.Module, time: int, execution: Execution
) -> tuple[core.ClosedJaxpr, list[str]]:
    """The forward pass as a program of the ids and then the module's arrays, with their names."""
    skeleton = Skeleton.of(module)

    def logits(tokens: jax.Array, *arrays: jax.Array) -> jax.Array:
        model = skeleton.fill(dict(zip(skeleton.slots, arrays, strict=True)))
        return inference_logits(model, tokens, execution)

    shapes = (jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in skeleton.slots.values())
    program = jax.make_jaxpr(logits)(jax.ShapeDtypeStruct((1, time), jnp.int32), *shapes)
    return program, list(skeleton.slots)


def require_autocast(module: nnx.Module, time: int, execution: Execution) -> None:
    refuse_rounded_integers(
        module, execution, lambda: traced_logits(module, time, execution)[0].jaxpr
    )


def vocab_size(module: nnx.Module, time: int) -> int:
    """The width of the logits, found without computing any."""
    if isinstance(module, Decoder):
        return module.config.vocab_size
    tokens = jax.ShapeDtypeStruct((1, time), jnp.int32)

    def call(parts: Any, ids: jax.Array) -> jax.Array:
        return logits_of(for_inference(nnx.unflatten(*parts)), ids)

    try:
        logits = jax.eval_shape(call, nnx.flatten(module), tokens)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{type(module).__name__} cannot be called, under jit, with ids of shape "
            f"{tokens.shape} alone ({described(error)})."
        ) from error
    return logits.shape[-1]
