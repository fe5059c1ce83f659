"""A spelling of a folder that Orbax and TensorStore cannot misread.

Orbax takes brackets for a pattern, and TensorStore takes a backslash for a slash. So a folder with
anything unusual in its path is handed to them through a link.
"""

import functools
import os
import re
import tempfile
from pathlib import Path

from etils import epath

from minillm_jax._base.errors import require
from minillm_jax._io.paths import is_local

PLAIN = re.compile(r"(?!.*(__lock|orbax))[A-Za-z0-9_./=+ -]{1,1000}")


def plain_path(folder: epath.Path) -> epath.Path:
    if not is_local(folder) or PLAIN.fullmatch(str(folder)):
        return folder
    return epath.Path(_link_to(str(folder)))


@functools.cache
def _link_to(folder: str) -> Path:
    link = Path(tempfile.mkdtemp(dir=_links().name), "folder")
    require(
        PLAIN.fullmatch(str(link)),
        f"Both {folder} and TMPDIR have characters that Orbax misreads; set another TMPDIR.",
    )
    os.symlink(folder, link)  # noqa: PTH211
    return link


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="minillm-")
