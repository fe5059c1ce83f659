"""A model as lm-evaluation-harness asks for one. It answers as the harness's `hf` backend does."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from flax import nnx
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from minillm_jax._base.errors import CheckFailed, InputError, require
from minillm_jax._base.progress import progress
from minillm_jax._base.types import Precision
from minillm_jax._data.text.tokenizer import GENERATION_CONFIG, sidecar_json
from minillm_jax._inference.likelihood import Likelihoods, Query
from minillm_jax._inference.texts import Writer
from minillm_jax._inference.tokenizer import Tokenizer
from minillm_jax._model import traits
from minillm_jax._ops.token_ids import check_length


class HarnessModel(TemplateLM):
    def __init__(
        self,
        model: nnx.Module,
        words: Tokenizer,
        precision: Precision | None,
        context_len: int | None,
    ) -> None:
        super().__init__()
        if (length := context_len or traits.context_len(model)) is None:
            raise InputError(f"{type(model).__name__} states no context; give one.")
        require(length > 0, f"The context is {length}; give 1 or more.")
        check_length(length, traits.context_len(model))
        self.max_length, self._model, self._precision = length, model, precision
        self._public, self._words = words, words._words
        named = self._words.named_tokens
        ends = self._words.ids_of(named[x] for x in ("bos_token", "eos_token") if x in named)
        require(
            ends, "The tokenizer has neither BOS nor EOS to put before a text; name one that has."
        )
        self._first_id, self._last_id = ends[0], ends[-1]

    @property
    def prefix_token_id(self) -> int:
        return self._first_id

    @property
    def eot_token_id(self) -> int:
        return self._last_id

    @property
    def tokenizer_name(self) -> str:
        return self._words.where.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # A chat template may have spelt BOS out.
            add_special_tokens = not string.startswith(
                self._words.decode([self._first_id], special=True)
            )
        encoding = self._words.encoding(string)
        return self._words.backend.post_process(encoding, None, add_special_tokens).ids

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self._public.apply_chat_template(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        queries = []
        for texts, context, answer in requests:
            require(
                context and 0 < len(answer) <= self.max_length,
                f"The request {texts!r:.120} has {len(context)} tokens of context and "
                f"{len(answer)} to score. It needs some of each, and the model scores at most "
                f"{self.max_length}.",
            )
            queries.append(Query((context + answer)[-self.max_length - 1 :], len(answer)))
        with progress("Scoring", len(queries)) as advance:
            found = Likelihoods(self._model, self._precision, self.max_length)(queries, advance)
        sums = [float(x.log_probs.sum(dtype=float)) for x in found]
        if any(map(math.isnan, sums)):  # The harness would take such a choice for the likeliest.
            raise CheckFailed("The model's logits are not finite; check its weights for NaN.")
        return [(total, bool(x.is_greedy.all())) for total, x in zip(sums, found, strict=True)]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = [
            list(get_rolling_token_windows(x, self._first_id, self.max_length, 1)) for x in texts
        ]
        pairs = [(None, *make_disjoint_window(x)) for x in itertools.chain(*windows)]
        found = iter(self._loglikelihood_tokens(pairs))
        return [sum(next(found)[0] for _ in of_a_text) for of_a_text in windows]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        texts: dict[int, str] = {}
        with progress("Generating", len(requests)) as advance:
            for numbers in alike.values():
                writer, room = self._writer(requests[numbers[0]].args[1])
                rows = {
                    n: self.tok_encode(requests[n].args[0])[-room:] or [self._first_id]
                    for n in numbers
                }
                numbers.sort(key=lambda number: -len(rows[number]))
                outputs = writer.in_batches([rows[number] for number in numbers], seed=0)
                for number, output in zip(numbers, outputs, strict=True):
                    stops = writer.generation_config["stop_strings"]
                    texts[number] = postprocess_generated_text(
                        output.take(is_last=True), stops, None
                    )
                    advance(1)
        return [texts[number] for number in range(len(requests))]

    def _writer(self, asked: dict[str, Any]) -> tuple[Writer, int]:
        """For a task's way to generate, with the room that this leaves for a prompt."""
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        new, stops = settings.pop("max_gen_toks"), settings.pop("until")
        require(
            new < self.max_length and "max_length" not in settings,
            f"The task asks for {new} new tokens or for a max_length, and the model's context is "
            f"{self.max_length}; give it a max_gen_toks below that.",
        )
        stops = [*filter(None, stops), self._words.decode([self._last_id], special=True)]
        stated = sidecar_json(self._words.files, GENERATION_CONFIG) | settings
        stated |= {"max_new_tokens": new, "stop_strings": stops}
        options = self._model, self._words, self._precision, self.max_length
        return Writer(*options, stated=stated, is_chat=True), self.max_length - new
