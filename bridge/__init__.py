"""Moves models and runs between JAX and PyTorch, and proves that nothing changed.

Only the names in `__all__`, and those in `bridge.twins`, are public.
"""

from typing import TYPE_CHECKING

from minillm_jax._base.lazy import lazy_exports

if TYPE_CHECKING:
    from bridge._layouts.layout import Layout
    from bridge._match.mapping import load_mapping
    from bridge._match.match import match
    from bridge._parity.check import assert_parity, parity
    from bridge._read.load import from_torch, load
    from bridge._translate.translate import translate
    from bridge._write.save import convert, save, to_torch

__all__ = [
    "Layout",
    "assert_parity",
    "convert",
    "from_torch",
    "load",
    "load_mapping",
    "match",
    "parity",
    "save",
    "to_torch",
    "translate",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "_layouts.layout": ["Layout"],
        "_read.load": ["from_torch", "load"],
        "_match.mapping": ["load_mapping"],
        "_match.match": ["match"],
        "_parity.check": ["assert_parity", "parity"],
        "_translate.translate": ["translate"],
        "_write.save": ["convert", "save", "to_torch"],
    },
)
