"""RoPE's keys. transformers 4 has `rope_theta` and `rope_scaling`; 5 has `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.hugging_face.family import Part
from bridge._layouts.layout import Config, Fields
from bridge._layouts.reading import unknown_keys
from minillm_jax._base.errors import InputError, require
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.rope_scaling import FIELDS_OF, RopeScaling, amplitude

ORIGINAL, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
THEIR_NAMES = {
    "original_context_len": ORIGINAL,
    "short_factors": "short_factor",
    "long_factors": "long_factor",
}
NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
}
FULL, SLIDING = "full_attention", "sliding_attention"


def _settings(
    stated: ConfigReader, old: Any, new: Any, beside: Config, kinds: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """`beside` is what stands at the top of the config. `kinds` renames."""
    spellings = []
    for spelling in (beside, old or {}, new or {}):
        require(
            isinstance(spelling, dict), f"The RoPE settings of {stated.where} must be an object."
        )
        spellings.append(
            [
                ("rope_type", (kinds or {}).get(x, x)) if key in ("type", "rope_type") else (key, x)
                for key, x in spelling.items()
                if x is not None
            ]
        )
    rope: dict[str, Any] = {}
    disagree = "transformers 4 and 5 would disagree; make its RoPE settings the same."
    for name, value in (pair for spelling in spellings for pair in spelling):
        require(
            rope.setdefault(name, value) == value,
            f"{stated.where} gives {name} as both {rope[name]} and {value}, so {disagree}",
        )
    unseen = dict(spellings[2]).keys() - dict(spellings[0] + spellings[1]).keys() - {ORIGINAL}
    require(
        not (old and unseen),
        f"{stated.where} has rope_scaling, which hides the {', '.join(sorted(unseen))} of its "
        "rope_parameters from transformers; give all in one of them.",
    )
    return rope


def _scaling(
    stated: ConfigReader, rope: dict[str, Any], original: int | None = None
) -> dict[str, Any] | None:
    """Reads the scaling from what is left in `rope`. An `original` from the top level wins."""
    kind, inner = rope.pop("rope_type", "default"), rope.pop(ORIGINAL, None)
    require(
        kind == "default" or kind in FIELDS_OF,
        f"{stated.where} has the RoPE scaling {kind!r}; only {', '.join(FIELDS_OF)} are computed.",
    )
    scaling = None
    if kind != "default":
        if missing := [key for key in NEEDED[kind] if key not in rope]:
            raise InputError(
                f"The {kind} RoPE scaling of {stated.where} lacks {', '.join(missing)}."
            )
        context = stated.get("max_position_embeddings")
        if kind in ("llama3", "yarn") and original and inner not in (None, original):
            stated.notices.append(
                f"{stated.where} has {ORIGINAL} {original} at its top, which transformers 5 and we "
                f"take. transformers 4 takes the {inner} of its RoPE scaling."
            )
        rope[ORIGINAL] = original or inner or context
        scaling = {"kind": kind, "factor": rope.pop("factor", None) or context / rope[ORIGINAL]}
        if kind == "yarn":
            pair = [rope.pop(key, None) for key in ("mscale", "mscale_all_dim")]
            if all(pair):
                above, below = (0.1 * x * math.log(max(scaling["factor"], 1)) + 1 for x in pair)
                rope.setdefault("attention_factor", above / below)
        names = {THEIR_NAMES.get(name, name): name for name in FIELDS_OF[kind]}
        scaling |= {name: rope.pop(key) for key, name in names.items() if key in rope}
        rope.pop(ORIGINAL, None)
    if rope.get(PARTIAL) == 1:
        del rope[PARTIAL]
    if rope:
        raise unknown_keys(rope, f"The RoPE of {stated.where}")
    return scaling


def _without_ignored(stated: ConfigReader, rope: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in rope.items() if key not in (stated.hints.ignore_keys or ())}


def _spelt(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    values = {
        THEIR_NAMES.get(name, name): getattr(scaling, name) for name in FIELDS_OF[scaling.kind]
    }
    if scaling.kind == "longrope":  # transformers 4 would derive it from the context.
        values["attention_factor"] = amplitude(scaling)
    return {"rope_type": scaling.kind, "factor": scaling.factor} | {
        key: list(x) if isinstance(x, tuple) else x for key, x in values.items() if x is not None
    }


def _parameters(scaling: Config | None, theta: float) -> dict[str, Any]:
    return {**(scaling or {"rope_type": "default"}), "rope_theta": theta}


def _read(stated: ConfigReader, _: Fields) -> Fields:
    beside = {key: stated.get(key) for key in ("rope_theta", PARTIAL)}
    rope = _settings(stated, stated.get("rope_scaling"), stated.get("rope_parameters"), beside)
    rope = _without_ignored(stated, rope)
    theta = rope.pop("rope_theta", None)
    return {"rope_theta": theta, "rope_scaling": _scaling(stated, rope, stated.number(ORIGINAL))}


def _write(config: ModelConfig) -> Config:
    scaling = _spelt(config.rope_scaling)
    is_long = scaling and scaling["rope_type"] == "longrope"
    return {
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": _parameters(scaling, config.rope_theta),
    } | ({ORIGINAL: scaling[ORIGINAL]} if scaling and is_long else {})


def _read_partial(stated: ConfigReader, sizes: Fields) -> Fields:
    beside = {key: stated.get(key) for key in ("rope_theta", PARTIAL)}
    old, new = stated.get("rope_scaling"), stated.get("rope_parameters")
    rope = _settings(stated, old, new, beside, dict.fromkeys(("su", "yarn"), "longrope"))
    rope = _without_ignored(stated, rope)
    require(
        rope.get("rope_type") in (None, "default", "longrope"),
        f"{stated.where} has the RoPE scaling {rope.get('rope_type')!r}, which its class lacks.",
    )
    return {
        "rope_theta": rope.pop("rope_theta", None),
        "rope_dim": int(sizes["head_dim"] * rope.pop(PARTIAL, 1)) % sizes["head_dim"],
        "rope_scaling": _scaling(stated, rope, stated.number(ORIGINAL)),
    }


def _write_partial(config: ModelConfig) -> Config:
    keys, ours = dict(_write(config)), config.rope_scaling
    keys[PARTIAL] = (config.rope_dim or config.head_dim) / config.head_dim
    keys.setdefault(ORIGINAL, config.context_len)  # Phi-3 rebuilds its cache there.
    if ours and ours.kind == "longrope" and not ours.attention_factor:
        short = {"type": "longrope"} | {
            key: keys["rope_scaling"][key] for key in NEEDED["longrope"]
        }
        if ours.factor == config.context_len / ours.original_context_len:
            keys["rope_scaling"] = short  # transformers 4 takes these three keys and no other.
    theirs = _parameters(keys["rope_scaling"], config.rope_theta)
    return keys | {"rope_parameters": theirs | {PARTIAL: keys[PARTIAL]}}


def _read_by_layer_type(stated: ConfigReader, _: Fields) -> Fields:
    nested = dict(stated.get("rope_parameters") or {})
    full, sliding = nested.pop(FULL, None), nested.pop(SLIDING, None)
    if nested:
        raise stated.refusal("rope_parameters", f"and this family needs {FULL} and {SLIDING} in it")
    full = _settings(stated, None, full, {"rope_theta": stated.get("rope_theta")})
    full = _settings(stated, None, stated.get("rope_scaling"), full)
    sliding = _settings(stated, None, sliding, {"rope_theta": stated.get("rope_local_base_freq")})
    full, sliding = _without_ignored(stated, full), _without_ignored(stated, sliding)
    thetas = {
        "rope_theta": full.pop("rope_theta", None),
        "window_rope_theta": sliding.pop("rope_theta", 10_000.0),
    }
    if _scaling(stated, sliding):
        raise stated.refusal("rope_parameters", "which scale RoPE in the layers with a window")
    return thetas | {"rope_scaling": _scaling(stated, full)}


def _write_by_layer_type(config: ModelConfig) -> Config:
    scaling, local = _spelt(config.rope_scaling), config.window_rope_theta or config.rope_theta
    return {
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "rope_local_base_freq": local,
        "rope_parameters": {
            FULL: _parameters(scaling, config.rope_theta),
            SLIDING: _parameters(None, local),
        },
    }


ROPE = Part(_read, _write)
PARTIAL_ROPE = Part(_read_partial, _write_partial)
ROPE_BY_LAYER_TYPE = Part(_read_by_layer_type, _write_by_layer_type)
