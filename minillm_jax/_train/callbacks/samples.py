"""Continues fixed prompts as a run goes, with the defaults and the seed of `generate`."""

from collections.abc import Callable
from typing import Any

from minillm_jax._base.errors import log, printable
from minillm_jax._data.chat.prompts import prompt_ids, stop_ids
from minillm_jax._data.text.detokenize import Continuation
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._inference.generate import generate
from minillm_jax._train.events import Callback, Event
from minillm_jax._train.settings.config import MonitoringConfig


class Samples(Callback):
    def __init__(
        self,
        settings: MonitoringConfig,
        words: Tokenizer,
        vocab_size: int,
        context_len: int | None,
        is_due: Callable[[int], bool],
    ) -> None:
        self._settings, self._words, self._is_due = settings, words, is_due
        self._rows = [prompt_ids(x, words, settings.sample_chat) for x in settings.sample_prompts]
        words.require_embedded((id_ for row in self._rows for id_ in row), vocab_size, "A prompt")
        self._stops = [id_ for id_ in stop_ids(words, settings.sample_chat) if id_ < vocab_size]
        self._context_len = context_len

    def __call__(self, event: Event) -> None:
        if not (self._is_due(event.step) and event.metrics):  # Those raise if the run diverged.
            return
        settings, words = self._settings, self._words
        options: dict[str, Any] = {
            "valid_vocab": words.vocab_size,
            "context_len": self._context_len,
        }
        new, _ = generate(
            event.model, self._rows, settings.sample_tokens, eos_id=self._stops, **options
        )
        for prompt, row, tokens in zip(settings.sample_prompts, self._rows, new, strict=True):
            output = Continuation(words, [] if settings.sample_chat else row, "", self._stops, ())
            for token in tokens.tolist():
                output.add(token)
            event.log_sample(prompt, text := output.take(is_last=True))
            log.info("Step %d: %s -> %s", event.step, printable(prompt), printable(text))
