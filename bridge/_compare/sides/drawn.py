"""Inputs that a check makes for itself."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.padding import masks_among
from bridge._compare.sides.torch_side import Original
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.limits import require_on_host

DEFAULT_LENGTH = 512
LONGEST = 2100
"""The longest sequence that is tried unasked, which passes a window of 2,048."""
CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "context_len", "block_size")


def rows_for(length: int) -> int:
    """Several, to show rows that mix, and a number that a small mesh divides."""
    return 4 if length <= 128 else 2


def random_ids(
    port: Port, original: Original, seq_len: int | None, random: np.random.Generator
) -> Inputs:
    """From the table that they are looked up in, and as many as the module takes, up to 512."""
    vocabulary = _vocabulary(original)
    length = seq_len or min(context_of(original) or DEFAULT_LENGTH, DEFAULT_LENGTH)
    require_on_host(32 * length * (length + vocabulary), f"{length:,} tokens", "lower --seq-len")
    while True:
        ids = random.integers(vocabulary, size=(8, length))
        options = (Inputs.of(ids[:rows]) for rows in (rows_for(length), 4, 8, 1))
        # A mesh may need more rows, and a port with no batch axis of its own takes only one.
        inputs = next(filter(port.takes, options), Inputs.of(ids[: rows_for(length)]))
        for option in (inputs, Inputs.of(ids[:1])):
            with contextlib.suppress(InputError):
                original(option)
                return option
        if seq_len or length < 4:
            return inputs
        length //= 2


def drawn_ids(original: Original, random: np.random.Generator) -> Inputs:
    """A few short rows, for a module that has no port yet."""
    length = min(context_of(original) or 24, 24)
    return Inputs.of(random.integers(_vocabulary(original), size=(2, length)))


def redrawn(array: np.ndarray, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Other numbers of the same kind: ids from the same range, or else its own elements."""
    if array.dtype.kind == "i":
        return random.integers(array.min(), array.max() + 1, shape, array.dtype)
    return array.reshape(-1)[random.integers(array.size, size=shape)]


def lengthened(
    original: Original, inputs: Inputs, length: int, random: np.random.Generator
) -> Inputs | None:
    """None unless the inputs are one sequence and its masks, and the length is within reach."""
    masks = {id(mask.array): mask for mask in masks_among(original, inputs)}
    others = [array for array in inputs.arrays if id(array) not in masks]
    length = min(length, context_of(original) or length)
    if len(others) != 1 or others[0].ndim not in (2, 3):
        return None
    batch, time, *rest = others[0].shape
    if not time < length <= LONGEST:
        return None

    def longer(array: np.ndarray) -> np.ndarray:
        if id(array) in masks:
            return np.full((batch, length), masks[id(array)].real, array.dtype)
        return redrawn(array, (batch, length, *rest), random)

    return inputs.map(longer)


def context_of(original: Original) -> int | None:
    return _stated(original, *CONTEXT_NAMES)


def window_of(original: Original) -> int | None:
    return _stated(original, "sliding_window", "window_size", "window")


def _vocabulary(original: Original) -> int:
    probe, sizes = [1, 0, 0, 1], []

    def note(table: Any, args: Any) -> None:
        if args and args[0].flatten().tolist() == probe:
            sizes.append(table.num_embeddings)

    advice = "Give the inputs (--inputs), since random ids are drawn only for a module that"
    with contextlib.ExitStack() as stack:
        for part in original.module.modules():
            if isinstance(part, nn.Embedding):
                stack.enter_context(part.register_forward_pre_hook(note))
        try:
            original(Inputs.of([probe]))
        except InputError as error:
            raise InputError(f"{advice} takes ids alone. {error}") from error
    require(sizes, f"{advice} looks them up in an nn.Embedding.")
    return min(sizes)


def _stated(original: Original, *names: str) -> int | None:
    module = original.module
    for holder in (getattr(module, "config", None), getattr(module, "cfg", None), module):
        for name in names:
            found = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
            if type(found) is int:
                return found
    return None
