"""The built-in layouts by name."""

from bridge._layouts import pico
from bridge._layouts.hugging_face.choice import HUGGING_FACE, TRANSFORMERS4, refuse_other_models
from bridge._layouts.layout import Config, Layout
from bridge._layouts.litgpt import LITGPT
from bridge._layouts.meta import LLAMA2C, META
from bridge._layouts.minillm import MINILLM
from minillm_jax._base.errors import require
from minillm_jax._base.user_code import named_object

LAYOUTS = {one.name: one for one in (MINILLM, pico.PICO, HUGGING_FACE, META, LLAMA2C, LITGPT)}
"""Those that are detected."""
NAMED = LAYOUTS | {TRANSFORMERS4.name: TRANSFORMERS4}


def layout_named(name: str | Layout, flag: str = "--layout", others: str = "") -> Layout:
    """One of ours, the user's own, or the one at FILE.py:NAME."""
    found = named_object(name, flag) if isinstance(name, str) and ".py:" in name else name
    if isinstance(found, Layout):
        return found
    require(
        isinstance(found, str) and found in NAMED,
        f"There is no PyTorch layout {name!r:.60}; choose {others}{', '.join(NAMED)}, or give a "
        "bridge.Layout of your own (FILE.py:NAME in a command).",
    )
    return NAMED[found]


def refuse_early(config: Config, where: object) -> None:
    """A config.json that none of our layouts reads."""
    refuse_other_models(config, where, (*pico.MODEL_TYPES, MINILLM.name))
