"""The module that a run trains, and where its first values come from."""

import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._data.text.tokenizer import Sidecars
from minillm_jax._model import traits
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.foreign import attentions_of, blocks_of
from minillm_jax._model.probes import keeps_examples_apart
from minillm_jax._model.skeleton import Arrays, Skeleton, named_arrays, shape_faults, shapes_of
from minillm_jax._model.traits import what_differs
from minillm_jax._ops.sharding import on_host
from minillm_jax._ops.token_ids import check_length
from minillm_jax._train.sharded_init import InitProgram

LONGEST_DEFAULT_SEQUENCE = 2048


@dataclass(frozen=True, eq=False)
class Trainee:
    module: Any
    config: ModelConfig | None
    """The config of the `Decoder` that the module is or wraps, or that its factory took."""
    stored: Lazy = field(default_factory=dict)
    """Arrays that take the place of the module's own."""
    init: InitProgram | None = None
    """Makes the arrays of a module that came from a factory, and so is abstract."""
    sidecars: Sidecars = field(default_factory=dict)
    is_fresh: bool = False
    """Whether it has learnt no vocabulary yet, so that a tokenizer may be trained for it."""
    factory_config: ModelConfig | None = None
    """The config that its factory was given, if that made another of it."""
    wrapped: Any = None
    """What trains in its place: a copy with more weights, as LoRA and DPO make."""
    constants: frozenset[str] = frozenset()
    """The weights of that copy that never change, and that a run stores once."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """From each of them that starts as another weight does, to that weight."""
    unwrap: Callable[[Arrays], Arrays] = dict
    """Turns that copy's arrays into the module's."""

    @property
    def trained(self) -> Any:
        return self.module if self.wrapped is None else self.wrapped

    @functools.cached_property
    def skeleton(self) -> Skeleton:
        """With float32 weights. Only the stock decoder's constants may stay in bfloat16."""
        own = Skeleton.of(self.trained)

        def dtype_of(name: str) -> Any:
            came_in = self.stored.get(name) or self.stored.get(self.copies.get(name, ""))
            is_narrow = (came_in or own.slots[name]).dtype == jnp.bfloat16
            stays = is_narrow and name in self.constants and not self.differs
            return jnp.dtype(jnp.bfloat16 if stays else jnp.float32)

        slots = {name: slot._replace(dtype=dtype_of(name)) for name, slot in own.weights.items()}
        return dataclasses.replace(own, slots=own.slots | slots)

    def holding(self, arrays: Arrays) -> Any:
        """The module, with what the trained arrays come to."""
        own = self.skeleton if self.wrapped is None else Skeleton.of(self.module)
        return own.fill(self.unwrap(arrays))

    @functools.cached_property
    def differs(self) -> str | None:
        return what_differs(self.module)

    @property
    def is_decoder(self) -> bool:
        return isinstance(self.module, Decoder)

    @functools.cached_property
    def decoder_config(self) -> ModelConfig | None:
        return traits.decoder_config(self.module)

    @property
    def has_attention(self) -> bool:
        """Any that can take one of our kernels."""
        return bool(self.decoder_config or attentions_of(self.module))

    def within_reach(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Some settings act through our layers. A module without any has them fixed."""
        fixed: dict[str, Any] = {} if self.decoder_config else {"scan_layers": False}
        if not (self.decoder_config or blocks_of(self.module)):
            fixed["remat"] = "none"
        is_reached = settings.get("precision") != "bfloat16" or traits.has_our_layers(self.module)
        traits.require_reaches(self.module, "precision bfloat16", is_reached)
        for name, value in fixed.items():
            traits.require_reaches(self.module, name, settings.get(name, value) == value)
        if traits.has_own_loop(self.module):
            fixed["scan_layers"] = False
            require(
                not settings.get("scan_layers"),
                "scan_layers scans the stock loop over the blocks, and this model has an "
                "apply_blocks of its own; leave it out.",
            )
        return {**settings, **fixed}

    def sequence_length(self, asked: int | None, *, whole_context: bool = False) -> int:
        context = config.context_len if (config := self.decoder_config or self.config) else None
        if asked is not None:
            require(asked > 0, f"seq_len is {asked}; it must be 1 or more.")
            check_length(asked, context)
            return asked
        if context is None:
            raise InputError(f"{type(self.module).__name__} states no context; give --seq-len.")
        return context if whole_context else min(context, LONGEST_DEFAULT_SEQUENCE)

    @functools.cached_property
    def can_pack(self) -> bool:
        if self.differs is None or (self.is_decoder and keeps_examples_apart(self.module)):
            return True
        cause = "lets one example reach the next" if self.is_decoder else "is given the ids alone"
        log.warning("Each example gets a row of its own, since the module %s.", cause)
        return False

    def frozen(self, patterns: Sequence[str]) -> frozenset[str]:
        names, frozen = list(self.skeleton.weights), set(self.constants)
        for pattern in patterns:
            if not (matched := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
                inside = (
                    [f"{pattern}.*"]
                    if any(name.startswith(f"{pattern}.") for name in names)
                    else []
                )
                nearest = inside or difflib.get_close_matches(pattern, names, n=1, cutoff=0)
                raise InputError(
                    f"freeze: {pattern!r} matches none of the weights ({some_of(names)}). "
                    f"Did you mean {next(iter(nearest), None)!r}?"
                )
            frozen.update(matched)
        cause = "freeze matches every weight" if names else "The module has no nnx.Param"
        require(len(frozen) < len(names), f"{cause}, so there is nothing to train.")
        return frozenset(frozen)

    def values(self, name: str) -> LazyArray:
        """What one of the module's own arrays starts as."""
        if name in self.stored:
            return self.stored[name]
        own = named_arrays(self.module)[name]
        if self.init and isinstance(own, jax.ShapeDtypeStruct):
            own = self.init.run({name: None})[name]
        return LazyArray.of(on_host(own))

    def first_arrays(self, blanks: Mapping[str, Any]) -> Arrays:
        """Copies, each made where it will live. `blanks` have the dtypes and the shardings."""
        own: dict[str, Any] = named_arrays(self.trained)
        sources = {name: self.copies.get(name, name) for name in self.skeleton.slots}
        abstract = [
            like
            for like in dict.fromkeys(sources.values())
            if like not in self.stored and isinstance(own[like], jax.ShapeDtypeStruct)
        ]
        for like in abstract:
            require(
                self.init and like in self.init.outputs,
                f"The module's {like} has a shape but no values; build it with rngs, and without "
                "nnx.eval_shape.",
            )
        made = self.init.run({x: blanks[x].sharding for x in abstract}) if self.init else {}
        arrays = {}
        for name, like in sources.items():
            blank = blanks[name]
            if like in made:
                made[like] = made[like].astype(blank.dtype)
                arrays[name] = made[like] if name == like else jnp.copy(made[like])
            else:
                source = self.stored.get(like) or LazyArray.of(own[like])
                arrays[name] = source.astype(blank.dtype).to_devices(blank.sharding)
        return arrays


def shared_arrays(module: nnx.Module, stored: Lazy, where: str) -> Lazy:
    """What `--init` has for a module. A changed one may have more than that, or less."""
    slots = Skeleton.of(module).slots
    shared = {name: array for name, array in stored.items() if name in slots}
    faults = shape_faults(shapes_of(shared), {name: slots[name].shape for name in shared})
    require(not faults, f"The arrays in {where} do not fit the module ({faults}).")
    require(shared, f"The module has none of the arrays in {where} ({some_of(list(stored))}).")
    if new := [name for name in slots if name not in stored]:
        log.warning("%s lacks %s, which start as the module made them.", where, some_of(new))
    if unused := [name for name in stored if name not in slots]:
        log.warning("The module has no place for %s of %s.", some_of(unused), where)
    return shared
