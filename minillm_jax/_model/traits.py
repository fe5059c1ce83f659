"""What can be told of any module, ours or not, before it runs."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from minillm_jax._errors import InputError, require
from minillm_jax._model.config import ModelConfig, Precision
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.protocol import logits_of
from minillm_jax._model.pure import for_inference, portable
from minillm_jax._model.skeleton import require_module
from minillm_jax._model.traced import refuse_rounded_integers, traced_logits
from minillm_jax._ops import with_fast_forms
from minillm_jax._ops.execution import Execution
from minillm_jax._user_code import described
from minillm_jax.layers import Linear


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
    """For a pass of which no derivative is taken."""
    if (decoder := decoder_in(module)) is not None:
        run = decoder._execution(precision)
    else:
        reaches = precision != "bfloat16" or has_our_layers(module)
        require_reaches(module, "precision bfloat16", reaches)
        run = Execution(precision or "float32")
    run = dataclasses.replace(run, shortcuts=True)
    return with_fast_forms(run) if has_our_layers(module) else run


def require_autocast(module: nnx.Module, time: int, run: Execution) -> None:
    refuse_rounded_integers(module, run, lambda: traced_logits(module, time, run)[0])


def vocab_size(module: nnx.Module, time: int) -> int:
    """Of a module that is not ours, the width of its logits, found without computing any."""
    if isinstance(module, Decoder):
        return module.config.vocab_size
    tokens, model = jax.ShapeDtypeStruct((1, time), jnp.int32), portable(module)
    try:
        logits = jax.eval_shape(
            lambda model, ids: logits_of(for_inference(model), ids), model, tokens
        )
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{type(module).__name__} cannot be called, under jit, with ids of shape "
            f"{tokens.shape} alone ({described(error)})."
        ) from error
    return logits.shape[-1]
