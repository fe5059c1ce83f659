"""What stores of formats 1 and 2 lack, and how that is made up for.

A run of those formats may also have fingerprinted another tool's token files differently.
`Store.as_opened_earlier` opens them that way again.
"""

from collections.abc import Sequence

from etils import epath

from minillm_jax._base.errors import log
from minillm_jax._data.read.files import digest
from minillm_jax._data.store import integrity
from minillm_jax._data.store.column import Column
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._io.paths import is_local
from minillm_jax._io.transfer import local_copy

ADDED = {2: ("checksums.bin",), 3: ("answers.bin", "shortest", "longest", "plan", "report")}
"""The files, and the keys of `store.json`, that each format added."""


def lacks(version: int, name: str) -> bool:
    return any(version < since and name in names for since, names in ADDED.items())


def whole_fingerprint(folder: epath.Path, files: Sequence[str], size: int) -> str | None:
    """Format 1 has no checksums, so all of it is read. None if that would take too long."""
    if is_local(folder) or size <= integrity.CHECKED_AT_EACH_START:
        copies = [local_copy(folder / name) for name in files]
        return integrity.found_once(copies, lambda: digest(copies))[:32]
    log.warning(
        "%s is of format 1, which cannot be checked without reading all of it, so it is read "
        "unchecked. A store that is prepared anew is checked as it is read.",
        folder,
    )
    return None


def text_bytes(stated: int, longest: int, tokens: Column, tokenizer: Tokenizer) -> int:
    """Before format 3, which added `longest`, the spellings of special tokens were counted."""
    if longest:
        return stated
    blocks = (tokens[at : at + 2**20] for at in range(0, len(tokens), 2**20))
    return min(stated, sum(len(tokenizer.decode(ids).encode()) for ids in blocks))
