"""Config files, in JSON or YAML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from minillm_jax._base.errors import require
from minillm_jax._io.documents import parse_yaml, read_json
from minillm_jax._io.paths import read_text, to_json


def read_config_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".json":
        return read_json(path)
    values = parse_yaml(read_text(path, "config"), path)
    require(isinstance(values, dict), f"{path} must hold keys with their values.")
    return {str(key): value for key, value in values.items()}


def write_config_file(path: Path, config: Mapping[str, Any]) -> None:
    is_json = path.suffix == ".json"
    path.write_bytes(to_json(config) if is_json else yaml.safe_dump(dict(config)).encode())
