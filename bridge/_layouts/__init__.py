"""The PyTorch layouts: one table each, read in both directions."""

import collections
from collections.abc import Iterable

from bridge._layouts.llama import LLAMA
from bridge._layouts.minillm import MINILLM
from bridge._layouts.pico import PICO
from bridge._layouts.table import Layout
from minillm_jax._errors import require

LAYOUTS = {layout.name: layout for layout in (MINILLM, PICO, LLAMA)}
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def layout_named(name: str) -> Layout:
    require(name in LAYOUTS, f"There is no PyTorch layout {name!r}; choose {', '.join(LAYOUTS)}.")
    return LAYOUTS[name]


def detect(keys: Iterable[str], where: object) -> tuple[Layout, dict[str, str]]:
    """The layout that most keys belong to, and for each key its name without the wrappers."""
    bare = {key: ".".join(part for part in key.split(".") if part not in WRAPPERS) for key in keys}
    votes = collections.Counter(
        (layout.name, match["prefix"])
        for layout in LAYOUTS.values()
        for name in bare.values()
        if (match := layout.layer_pattern.fullmatch(name))
    )
    require(
        votes,
        f"The tensors in {where} ({', '.join(list(bare)[:3]) or 'none'}, ...) are not those of "
        "mini-llm, Pico or a Llama-style causal language model.",
    )
    (name, prefix), _ = votes.most_common(1)[0]
    names = {key: name.removeprefix(prefix) for key, name in bare.items()}
    require(len(set(names.values())) == len(names), f"{where} holds two models; save one alone.")
    return LAYOUTS[name], names


def bare_names(layout: Layout, keys: Iterable[str], where: object) -> dict[str, str]:
    """For each key, the layout's name for it."""
    return detect(keys, where)[1]
