"""The findings of a parity check, with the ways to write them out."""

import dataclasses
import json
import math
from typing import Any

from bridge._compare.report.findings import Findings
from bridge._compare.report.page import render
from minillm_jax._base.errors import log
from minillm_jax._io.paths import PathLike, locate, make_folder, write_whole


class Report(Findings):
    """What `parity` returns: the `Findings`, and the ways to write them out."""

    _pairs: list[Any]
    """The outputs that were compared."""
    _is_finite = True
    """Whether the module's outputs hold no NaN."""

    def _tell_blind_spots(self) -> None:
        """A caller who looks only at `ok` must hear of them too."""
        for notice in self.blind_spots if self.ok else ():
            log.warning(notice)

    def to_json(self) -> str:
        """Strict JSON: NaN and infinity become null."""
        values = {"ok": self.ok, "finding": self.finding, **dataclasses.asdict(self)}
        values["rows"] = [dataclasses.asdict(row) | {"ok": row.ok} for row in self.rows]
        return json.dumps(_finite(values))

    def save_html(self, path: PathLike) -> None:
        """Writes one self-contained page with the rows and the charts."""
        make_folder(locate(path).parent)
        write_whole(locate(path), render(self).encode())


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
