"""Which layout some tensors are in, whatever their names have been wrapped in."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bridge._layouts.layout import EACH_EXPERT, Config, Layout
from bridge._layouts.reading import matches
from bridge._layouts.registry import LAYOUTS, refuse_early
from minillm_jax._base.errors import InputError, require

WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
ROPE_TABLES = re.compile(r"(.*\.)?(rotary_emb\.inv_freq|rope_cos|rope_sin|_freqs_cis)")


class Detected(NamedTuple):
    layout: Layout
    names: dict[str, str]
    """For each key, the layout's name. Buffers are left out."""
    config: Config
    doubt: str | None = None


def detect(
    keys: Collection[str],
    where: object,
    configs: Sequence[Config] = (),
    marks: Collection[str] = (),
    given: Layout | None = None,
) -> Detected:
    """The layout that names most of the keys. `marks` are the names of files and their entries."""
    layouts = [given] if given else list(LAYOUTS.values())
    counts = {
        layout: {one: _best_prefix(one, keys)[1] for one in layout._spellings()}
        for layout in layouts
    }
    most = max(count for spellings in counts.values() for count in spellings.values())
    likeliest = [layout for layout in layouts if most in counts[layout].values()]
    signed = [x for x in likeliest if x._is_signed(x._own_config(configs), marks)]
    layout = (signed or likeliest)[0]
    config = layout._own_config(configs)
    variant = layout._variant_for(config, [x for x, n in counts[layout].items() if n == most])
    names = bare_names(variant, keys, where)
    # Layouts share a name or two, so that few prove nothing.
    if most <= (0 if given else len(names) / 3):
        if configs and not given:
            refuse_early(configs[0], where)
        raise InputError(
            f"The tensors in {where} ({', '.join(list(keys)[:3]) or 'none'}, ...) are not those of "
            + (
                f"the {given.name} layout, which has {given.layers}.0.{next(iter(given.layer))}."
                if given
                else "mini-llm, Pico or a Llama-style causal language model in a known layout "
                f"({', '.join(LAYOUTS)}). If only the names differ, see bridge.Layout."
            )
        )
    doubt = None
    if likeliest[1:] and len(signed) != 1:
        doubt = (
            f"{where} could be in the {' or the '.join(x.name for x in likeliest)} layout, and is "
            f"taken to be in {layout.name}; say which with --layout."
        )
    return Detected(variant, names, config, doubt)


def bare_names(layout: Layout, keys: Collection[str], where: object) -> dict[str, str]:
    prefix = _best_prefix(layout, keys)[0]
    names = {key: _unwrapped(key).removeprefix(prefix) for key in keys}
    require(len(set(names.values())) == len(names), f"{where} holds two models; save one alone.")
    return {
        key: name
        for key, name in names.items()
        if not (ROPE_TABLES.fullmatch(name) or matches(name, layout.buffers))
    }


def _best_prefix(layout: Layout, keys: Collection[str]) -> tuple[str, int]:
    """What stands before most of the layers' tensors, and before how many."""
    inner = "|".join(map(re.escape, layout.layer)).replace(re.escape(EACH_EXPERT), r"\d+")
    pattern = re.compile(rf"((?:.*\.)?){re.escape(layout.layers)}\.\d+\.(?:{inner})")
    found = (pattern.fullmatch(_unwrapped(key)) for key in keys)
    return next(iter(collections.Counter(m[1] for m in found if m).most_common(1)), ("", 0))


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)
