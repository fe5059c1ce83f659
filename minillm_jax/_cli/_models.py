"""What the commands that run a stored model share: opening it, and the flags for sampling."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import tyro

from bridge._hints import Hints
from minillm_jax._base.errors import InputError
from minillm_jax._base.types import Precision

if TYPE_CHECKING:
    from minillm_jax._data.text.tokenizer import Tokenizer
    from minillm_jax._inference.texts import Writer


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A setting that no flag gives follows the model's generation_config.json, then our default."""

    temperature: float | None = None
    """Lower is more predictable; 0 is greedy. By default 1."""
    top_k: int | None = None
    """Draw from this many of the likeliest tokens. 0 sets no limit. By default 50."""
    top_p: float | None = None
    """Draw from the likeliest tokens that together have this probability. By default 1."""
    min_p: float | None = None
    """Draw only tokens with at least this share of the likeliest one's probability."""
    repetition_penalty: float | None = None
    """Above 1, makes the tokens so far less likely."""
    eos_id: tuple[int, ...] = ()
    """Stop at these token ids instead of the model's own."""
    stop: tuple[str, ...] | None = None
    """Stop after any of these texts."""
    seed: int = 0
    """Decides the draws."""
    generation_config: bool = True
    """--no-generation-config samples by the flags and our defaults alone."""


SamplingFlags = Annotated[Sampling, tyro.conf.arg(name="")]
USUAL_SAMPLING = Sampling()


class Opened(NamedTuple):
    model: Any
    words: "Tokenizer"
    precision: Precision
    context_len: int | None
    """A module that states none reads no further back than it learnt to."""

    def writer(self, sampling: Sampling, max_new_tokens: int | None, is_chat: bool) -> "Writer":
        from minillm_jax._inference.texts import Writer

        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        flags = {name: getattr(sampling, name) for name in names}
        return Writer(
            *self,
            flags=flags | {"max_new_tokens": max_new_tokens, "stop_strings": sampling.stop},
            stated=None if sampling.generation_config else {},
            eos_ids=sampling.eos_id,
            is_chat=is_chat,
            valid_vocab=self.words.vocab_size,
        )

    def harnessed(self, seq_len: int | None = None) -> Any:
        from minillm_jax._inference.tasks import harness_model
        from minillm_jax._inference.tokenizer import Tokenizer

        context = self.context_len if seq_len is None else seq_len
        words = Tokenizer._of(self.words)
        return harness_model(self.model, words, precision=self.precision, context_len=context)


def open_model(
    source: str,
    hints: Hints,
    precision: Precision,
    module: str | None = None,
    tokenizer: str | None = None,
    chat_template: str | None = None,
    on_each_device: bool = False,
) -> Opened:
    from bridge._read.load import open_snapshot
    from minillm_jax._data.text.tokenizer import Tokenizer
    from minillm_jax._data.text.tokenizer_warnings import warn_about_tokenizer
    from minillm_jax._model.traits import decoder_config
    from minillm_jax._train.devices.spread import loaded_to_fit
    from minillm_jax._train.setup.factory import named_module

    snapshot = open_snapshot(source, hints, "bfloat16" if precision == "bfloat16" else "float32")
    own_module = named_module(module, snapshot)
    words = Tokenizer.of_model(snapshot.sidecars, tokenizer, source, snapshot.vocab_size)
    if words is None:
        raise InputError(f"{source} has no tokenizer.json; name one with --tokenizer.")
    warn_about_tokenizer(words := words.with_chat_template(chat_template))
    model = loaded_to_fit(snapshot, own_module, source, on_each_device)
    return Opened(model, words, precision, None if decoder_config(model) else snapshot.seq_len)
