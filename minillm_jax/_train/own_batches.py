"""The caller's batches, in the forms that a function, a DataLoader or a Grain loader gives them."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._data.batches.batch import Batch, BatchSource
from minillm_jax._ops.token_ids import IGNORED_TARGET, checked_tokens

Loader = Callable[[int], Any] | Iterable[Any]

OUR_KEYS = ("tokens", "targets", "mask", "segments")
TRANSFORMERS_KEYS = ("input_ids", "labels", "attention_mask")
FORMS = (
    "ids of shape [batch_size, seq_len + 1], a tuple or list (tokens, targets) with an optional "
    f"mask, or a dict with {', '.join(OUR_KEYS)} or with {', '.join(TRANSFORMERS_KEYS)}"
)


class OwnBatches:
    def __init__(self, loader: Loader) -> None:
        require(
            callable(loader) or hasattr(loader, "__iter__") or hasattr(loader, "__getitem__"),
            f"batches must be a function of the step or an iterable, not {type(loader).__name__}.",
        )
        self._loader = loader
        self._numbered = None if callable(loader) else enumerate(loader)
        self._latest: tuple[int, Any] = (-1, None)
        self._said: set[str] = set()
        self.counted_ignored_targets = False
        """Whether the run began when a target of -100 still counted in the mean."""

    def first_shape(self) -> tuple[int, ...]:
        return _parsed(self._fetch(0)).tokens.shape

    def source(
        self, shape: tuple[int, int], vocab_size: int, can_pack: Callable[[], bool], can_fill: bool
    ) -> BatchSource:
        current: dict[int, Batch] = {}

        def rows_of(step: int, rows: range) -> Batch:
            if step not in current:
                current.clear()
                batch = self._fitted(self._fetch(step), shape, step, can_fill)
                require(
                    batch.segments is None or can_pack(),
                    "The batch has segments, or padding before a token, which this module cannot "
                    "keep apart; give one example a row, padded on the right.",
                )
                current[step] = self._checked(batch, vocab_size)
            return jax.tree.map(lambda x: x[rows.start : rows.stop], current[step])

        return rows_of

    def _fetch(self, step: int) -> Any:
        if self._latest[0] == step:
            return self._latest[1]
        if self._numbered is None:
            self._latest = step, self._loader(step)  # type: ignore[operator]
            return self._latest[1]
        # A resumed run passes over the batches that it has already trained on.
        for _, batch in itertools.dropwhile(lambda pair: pair[0] < step, self._numbered):
            self._latest = step, batch
            return batch
        raise InputError(f"The batches ran out at step {step + 1}; give more, or fewer steps.")

    def _fitted(self, given: Any, shape: tuple[int, int], step: int, can_fill: bool) -> Batch:
        batch = _parsed(given)
        rows, time = batch.tokens.shape
        if isinstance(given, Mapping) and "input_ids" in given and time < shape[1]:
            # Collators pad only as far as the longest row.
            padding = ((0, 0), (0, shape[1] - time))
            batch = jax.tree.map(lambda x: np.pad(x, padding), batch)
        if step and 0 < rows < shape[0]:  # As at the end of a loader's epoch.
            require(
                can_fill,
                f"A batch has only {rows} rows, and a mean over sequences would count those that "
                "fill it up; give the loader drop_last=True.",
            )
            self._say_once(
                f"A batch has {rows} rows, so it is filled up with rows that are masked."
            )
            batch = jax.tree.map(lambda x: x[np.arange(shape[0]) % rows], batch)
            batch = batch._replace(mask=batch.mask * (np.arange(shape[0]) < rows)[:, None])
        require(
            batch.tokens.shape == shape,
            f"The batch of step {step + 1} has {(rows, time)} inputs, but batch_size and seq_len "
            f"are {shape}; make them agree.",
        )
        return batch

    def _checked(self, batch: Batch, vocab_size: int) -> Batch:
        tokens = checked_tokens(batch.tokens, vocab_size)
        targets = checked_tokens(batch.targets, vocab_size, targets=True)
        require(np.isfinite(batch.mask).all(), "A batch's mask has a value that is not finite.")
        is_ignored = np.asarray(targets) == IGNORED_TARGET
        if self.counted_ignored_targets and (is_ignored & (batch.mask != 0)).any():
            self._say_once(
                "A target of -100 is now left out of the mean, so this run's loss and gradients "
                "are larger from here on."
            )
        segments = None if batch.segments is None else batch.segments.astype(np.int32)
        return Batch(tokens, targets, (batch.mask * ~is_ignored).astype(np.float32), segments)

    def _say_once(self, notice: str) -> None:
        if notice not in self._said:
            log.warning(notice)
        self._said.add(notice)


def _parsed(given: Any) -> Batch:
    if isinstance(given, Mapping):
        return _from_transformers(given) if "input_ids" in given else _from_our_keys(given)
    # A DataLoader yields a list where its data set has a tuple. A list of rows is ids.
    if isinstance(given, tuple) or (isinstance(given, list) and given and np.ndim(given[0]) == 2):
        present = [part for part in given if part is not None] if given[4:] else given
        require(0 < len(present) <= 4, f"A batch has {len(given)} parts; give {FORMS}.")
        return _from_our_keys(dict(zip(OUR_KEYS, given, strict=False)))
    return _from_our_keys({"tokens": given})


def _from_our_keys(given: Mapping[str, Any]) -> Batch:
    arrays = _arrays(given, OUR_KEYS)
    tokens, targets, mask, segments = map(arrays.get, OUR_KEYS)
    assert tokens is not None
    if targets is None:
        require(len(arrays) == 1, "A batch with a mask or segments needs its targets too.")
        tokens, targets = tokens[:, :-1], tokens[:, 1:]
    return Batch(tokens, targets, np.ones(tokens.shape) if mask is None else mask, segments)


def _from_transformers(given: Mapping[str, Any]) -> Batch:
    """Its `labels` stand beside the ids that they name, and the shift is left to us."""
    arrays = _arrays(given, TRANSFORMERS_KEYS)
    ids = arrays["input_ids"]
    labels, is_token = arrays.get("labels", ids), arrays.get("attention_mask", ids >= 0) != 0
    require(
        ((labels == ids) | (labels == IGNORED_TARGET) | ~is_token).all(),
        "labels must be input_ids with -100 in places, unshifted as in transformers. For targets "
        "that are shifted already, name the two tokens and targets.",
    )
    padding_comes_first = (is_token[:, 1:] > is_token[:, :-1]).any()
    segments = is_token[:, :-1] if padding_comes_first else None
    return Batch(ids[:, :-1], labels[:, 1:], is_token[:, :-1] & is_token[:, 1:], segments)


def _arrays(given: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, np.ndarray]:
    unknown = [str(name) for name in given if name not in known]
    require(not unknown, f"A batch has {', '.join(unknown)}, which would go unused; give {FORMS}.")
    require(given.get(known[0]) is not None, f"A batch has no {known[0]}; give {FORMS}.")
    try:  # Copies, since a loader may fill the same buffer again.
        arrays = {
            name: np.atleast_2d(np.asarray(x.cpu() if hasattr(x, "cpu") else x)).copy()
            for name, x in given.items()
            if x is not None
        }
    except ValueError:
        raise InputError("The rows of a batch differ in length; pad them.") from None
    shapes = {name: array.shape for name, array in arrays.items()}
    require(
        len({*shapes.values()}) == 1 and all(array.ndim == 2 for array in arrays.values()),
        f"The parts of a batch must have one shape [batch_size, seq_len], but have {shapes}.",
    )
    return arrays
