"""From prompts to text, with a model's own tokenizer, stop tokens and generation config."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flax import nnx

from minillm_jax._base.errors import log
from minillm_jax._base.types import Precision
from minillm_jax._data.chat.prompts import stop_ids
from minillm_jax._data.text.detokenize import Continuation
from minillm_jax._data.text.tokenizer import GENERATION_CONFIG, Tokenizer, sidecar_json
from minillm_jax._inference.generate import Chunk, stream
from minillm_jax._inference.generation_config import read_generation
from minillm_jax._inference.sampler import Sampler
from minillm_jax._model import traits

ROWS_AT_ONCE = 64

Rows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Writer:
    model: nnx.Module
    words: Tokenizer
    precision: Precision | None = None
    context_len: int | None = None
    """For a module that states none."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    """By the generation config's names, in place of what it says."""
    stated: Mapping[str, Any] | None = None
    """In place of the generation config."""
    eos_ids: Sequence[int] = ()
    """In place of the model's own."""
    is_chat: bool = False
    """Whether to stop at the end of a turn."""
    valid_vocab: int | None = None

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return (
            sidecar_json(self.words.files, GENERATION_CONFIG)
            if self.stated is None
            else self.stated
        )

    def stream(
        self,
        rows: Rows,
        seed: int,
        openings: Sequence[str] | None = None,
        chunks: Callable[[Rows, int, Sampler, int], Iterator[Chunk]] | None = None,
    ) -> Iterator[list[Continuation]]:
        """Yields the same outputs each time that they have grown, and at least once.

        With `openings`, each continues its prompt's text and starts with its opening. `chunks`
        takes the place of `generate.stream`.
        """
        words, longest = self.words, max(map(len, rows))
        words.require_embedded((id_ for row in rows for id_ in row), self._embedded, "The prompt")
        where = f"The {GENERATION_CONFIG} of {words.where}"
        use, bans = read_generation(self.generation_config, self.flags, longest, where)
        sampler = Sampler(
            temperature=use.temperature,
            top_k=use.top_k if use.do_sample else 1,
            top_p=use.top_p,
            eos_ids=self._stop_ids,
            valid_vocab=self.valid_vocab,
            repetition_penalty=use.repetition_penalty,
            min_p=use.min_p,
            typical_p=use.typical_p,
            epsilon_cutoff=use.epsilon_cutoff,
            eta_cutoff=use.eta_cutoff,
            bans=bans,
        )
        outputs = [
            Continuation(words, row if openings else [], opening, sampler.eos_ids, use.stops)
            for row, opening in zip(rows, openings or [""] * len(rows), strict=True)
        ]
        chunks = chunks or functools.partial(
            stream, self.model, precision=self.precision, context_len=self.context_len
        )
        for new, _ in chunks(rows, use.new_tokens(longest), sampler, seed):
            for output, tokens in zip(outputs, new.tolist(), strict=True):
                for token in tokens:
                    output.add(token)
            if all(output.has_stopped for output in outputs):
                break
            yield outputs
        yield outputs

    def in_batches(self, rows: Rows, seed: int, follows_on: bool = False) -> Iterator[Continuation]:
        """Any number of rows, in their order. Every batch has the same size, to compile once."""
        size = min(ROWS_AT_ONCE, len(rows))
        for number, start in enumerate(range(0, len(rows), size or 1)):
            batch = list(rows[start : start + size])
            filled, openings = batch + batch[:1] * (size - len(batch)), [""] * size
            *_, outputs = self.stream(
                filled, (seed + number) % 2**32, openings if follows_on else None
            )
            yield from outputs[: len(batch)]

    @functools.cached_property
    def _embedded(self) -> int:
        return traits.vocab_size(self.model, self.context_len or 2)

    @functools.cached_property
    def _stop_ids(self) -> tuple[int, ...]:
        own, rows = stop_ids(self.words, self.is_chat), self._embedded
        if not self.eos_ids and (outside := [id_ for id_ in own if id_ >= rows]):
            log.warning(
                "The model cannot stop at %r, since that is token %d and it has only %d; resize "
                "its embedding to the tokenizer's %d.",
                self.words.backend.id_to_token(outside[0]),
                outside[0],
                rows,
                self.words.vocab_size,
            )
        return tuple(self.eos_ids or (id_ for id_ in own if id_ < rows))
