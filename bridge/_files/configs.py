"""Config files, in JSON or YAML."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from minillm_jax._errors import InputError, require
from minillm_jax._files import read_json, read_text, to_json


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 1e-5 as text, which is not what anyone who types it means."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value if key.value != "<<"]
        if twice := sorted({key for key in keys if keys.count(key) > 1}):
            raise yaml.YAMLError(f"{', '.join(twice)} stands twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_config_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".json":
        return read_json(path)
    try:
        values = yaml.load(read_text(path, "config"), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML ({' '.join(str(error).split())}).") from None
    require(isinstance(values, dict), f"{path} must hold keys with their values.")
    return {str(key): value for key, value in values.items()}


def write_config_file(path: Path, config: Mapping[str, Any]) -> None:
    is_json = path.suffix == ".json"
    path.write_bytes(to_json(config) if is_json else yaml.safe_dump(dict(config)).encode())
