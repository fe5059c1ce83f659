"""How text is sampled: by the flags, else the model's generation_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minillm_jax._base.errors import require, validated
from minillm_jax._inference.bans import Bans

OF_A_DRAW = ("temperature", "top_k", "top_p", "min_p")
USUAL_LENGTH = 64
LACKING = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "top_h", "dola_layers", "sequence_bias", "token_healing"), 0),
    **{"forced_bos_token_id": None, "forced_eos_token_id": None, "num_return_sequences": 1},
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "constraints", "force_words_ids"), 0),
}
"""transformers' other ways to choose a token, each with the value that turns it off."""


@dataclass(frozen=True)
class Generation:
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 50
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float | None = None
    stop_strings: str | tuple[str, ...] = ()
    max_new_tokens: int | None = None
    max_length: int | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop_strings,) if isinstance(self.stop_strings, str) else self.stop_strings

    def new_tokens(self, prompt: int) -> int:
        """`max_length` is mostly the model's whole context, so it only shortens the default."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        room = (self.max_length or 0) - prompt
        return min(room, USUAL_LENGTH) if room > 0 else USUAL_LENGTH


def read_generation(
    stated: Mapping[str, Any], flags: Mapping[str, Any], prompt: int, where: str
) -> tuple[Generation, Bans]:
    """`flags` go by the file's names, and are None where not given. `prompt` is its length."""
    typed = {key: value for key, value in flags.items() if value is not None}
    values = {key: value for key, value in stated.items() if value is not None}
    asked = {key: x for key, x in values.items() if x != LACKING.get(key, x) and x not in ([], {})}
    lacking = [f"{key} {value!r:.40}" for key, value in asked.items()]
    require(
        not lacking,
        f"{where} asks for {', '.join(lacking)}, which is not available here. To sample by the "
        "flags alone, give --no-generation-config.",
    )
    own = validated(Generation, values, where)  # Before a flag can be blamed for its faults.
    values |= {"top_k": max(own.top_k, 0), "top_p": own.top_p or None}  # As servers turn them off.
    if typed.keys() & OF_A_DRAW:
        values["do_sample"] = True
    if isinstance(least := values.get("min_length"), int):
        values.setdefault("min_new_tokens", least - prompt)
    return validated(Generation, values | typed, "The flags"), validated(Bans, values, where)
