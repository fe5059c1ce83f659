"""Weights and inputs on which a wrong port would agree too, and inputs on which it would not."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.torch_side import Original
from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._base.limits import require_on_host

DEFAULT_LENGTH = 512
SHORT = 64
CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "context_len", "block_size")


def blind_spots(original: Original, inputs: Inputs, of_weights: bool = True) -> list[str]:
    notices = []
    if of_weights and (flat := [*_flat_weights(original)]):
        notices.append(
            f"{some_of(flat, 3)}: each is one number repeated, as fresh norms and biases are, so "
            "a port that drops or misuses them would agree too. Give randomize=True (--randomize) "
            "to check with random weights as well."
        )
    if ids := [array for array in inputs.ids if array.ndim > 1]:
        length = max(array.shape[-1] for array in ids)
        window, context = _stated(original, "sliding_window"), _stated(original, *CONTEXT_NAMES)
        if length < min(context or SHORT, SHORT) or length <= (window or 0) < (context or np.inf):
            beyond = f", such as its window of {window}" if window and length <= window else ""
            notices.append(
                f"A sequence of {length} is too short to show faults of later positions{beyond}. "
                "Give a longer one, or none to have random ids drawn."
            )
    named = {f"Input {place}": x for place, x in enumerate(inputs.args)} | inputs.kwargs
    for name, array in named.items():
        if isinstance(array, np.ndarray) and array.size > 1 and array.min() == array.max():
            notices.append(
                f"{name} is one number repeated, which hides faults in its use; vary it."
            )
    return notices


def interchangeable(original: Original) -> list[str]:
    """What random weights cannot show either, since they come by a mapping found for the port."""
    flat = _flat_weights(original)
    counts = Counter(flat.values())
    alike = [name for name, contents in flat.items() if counts[contents] > 1]
    notice = (
        f"{some_of(alike, 3)}: some hold the same numbers, so no check can tell whether your "
        "conversion swaps them. Convert with bridge.match, or check trained weights."
    )
    return [notice] if alike else []


def _flat_weights(original: Original) -> dict[str, tuple[int, float]]:
    """Each one's size and its one number."""
    return {
        name: (weight.numel(), weight.amin().item())
        for name, weight in original.module.named_parameters()
        if weight.numel() > 1 and weight.amin() == weight.amax()
    }


def random_ids(original: Original, seq_len: int | None, random: np.random.Generator) -> Inputs:
    """From the table that they are looked up in, and as many as the module takes, up to 512."""
    vocabulary = _vocabulary(original)
    length = seq_len or min(_stated(original, *CONTEXT_NAMES) or DEFAULT_LENGTH, DEFAULT_LENGTH)
    require_on_host(16 * length * (length + vocabulary), f"{length:,} tokens", "lower --seq-len")
    while True:
        inputs = Inputs.of(random.integers(vocabulary, size=(1, length)))
        if seq_len or length < 4:
            return inputs
        with contextlib.suppress(InputError):
            original(inputs)
            return inputs
        length //= 2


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
