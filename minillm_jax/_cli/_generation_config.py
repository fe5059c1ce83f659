"""What `minillm generate` takes from a model's generation_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minillm_jax._data.tokenizer import GENERATION_CONFIG, Companions, companion_json
from minillm_jax._errors import log, validated

HARMLESS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("transformers_version", "use_cache", "cache_implementation", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
)
NEUTRAL_AT_1 = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"),
    *("encoder_repetition_penalty", "guidance_scale"),
)


@dataclass(frozen=True)
class Applied:
    repetition_penalty: float | None = None
    min_p: float | None = None
    stop_strings: str | tuple[str, ...] = ()

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop_strings,) if isinstance(self.stop_strings, str) else self.stop_strings


def read_generation_config(
    companions: Companions, in_use: Mapping[str, Any], typed: set[str]
) -> Applied:
    """`in_use` has the settings that keep our defaults, and `typed` those given as flags."""
    stated = companion_json(companions, GENERATION_CONFIG)
    stated = {key: value for key, value in stated.items() if value is not None and key[:1] != "_"}
    same = dict.fromkeys(NEUTRAL_AT_1, 1) | {"do_sample": in_use["temperature"] > 0} | dict(in_use)
    overruled = typed | {"do_sample" * ("temperature" in typed)}
    overruled |= {"max_length" * ("max_new_tokens" in typed)}
    left_out = [
        f"{key} {value!r:.40}"
        for key, value in stated.items()
        if key not in (*HARMLESS, *vars(Applied()), *overruled)
        and (value != same[key] if key in same else value not in (0, [], {}))
    ]
    if left_out:
        log.warning("Of %s, these are not applied: %s.", GENERATION_CONFIG, ", ".join(left_out))
    return validated(Applied, stated, GENERATION_CONFIG)
