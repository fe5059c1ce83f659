"""Settings in JSON, TOML and YAML, within limits that keep a small file from becoming a big job."""

import collections
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from etils import epath

from minillm_jax._base.errors import InputError, require
from minillm_jax._io.paths import PathLike, read_bytes, read_text, refuse_lfs_pointer

DEEPEST, MOST_VALUES, LONGEST_YAML = 64, 10**6, 2**20
DOTTED_KEY = re.compile(rf"""(?m)^[ \t\[]*(?>([\w-]+|"[^"\n]*"|'[^'\n]*') *\. *){{{DEEPEST}}}""")


def parse_json(content: bytes, where: object) -> dict[str, Any]:
    refuse_lfs_pointer(content, where)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON ({error}); repair or replace it.") from None
    require(isinstance(value, dict), f"{where} must hold a JSON object, between {{ and }}.")
    expanded_size(value, where)
    return value


def read_json(path: epath.Path | Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def read_versioned(path: epath.Path | Path, newest: int) -> dict[str, Any]:
    record = read_json(path)
    version = record.get("format_version")
    require(
        type(version) is int and version > 0,
        f"{path} has no format_version, so it is damaged or another tool's; choose another path.",
    )
    require(
        record["format_version"] <= newest,
        f"{path} has format version {version}, and this release reads up to {newest}; upgrade "
        "minillm-jax.",
    )
    return record


def read_toml(path: PathLike, what: str) -> dict[str, Any]:
    text = read_text(path, what)
    require(not DOTTED_KEY.search(text), _too_deep(path))  # The parser's time is its square.
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(_too_deep(path)) from None
    expanded_size(table, path)
    return table


def parse_yaml(text: str, where: object) -> Any:
    import yaml

    def inside(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.SequenceNode):
            return node.value
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        keys = collections.Counter(x.value for x, _ in pairs if isinstance(x, yaml.ScalarNode))
        if twice := sorted(key for key, times in keys.items() if times > 1 and key != "<<"):
            raise yaml.YAMLError(f"{', '.join(twice)} stands twice")
        return [part for pair in pairs for part in pair]

    class Loader(yaml.SafeLoader):
        """YAML 1.1 reads 1e-5 as text, which is not what anyone who types it means."""

    exponent = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, "-+.0123456789")
    require(len(text) <= LONGEST_YAML, f"{where} is past the limit of {LONGEST_YAML:,} characters.")
    try:
        root = (loader := Loader(text)).get_single_node()
        require(
            root is None or expanded_size(root, where, inside) <= MOST_VALUES,
            f"The aliases in {where} expand past the limit of {MOST_VALUES:,} values.",
        )
        return root and loader.construct_document(root)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where} is not valid YAML ({' '.join(str(error).split())}).") from None
    except RecursionError:
        raise InputError(_too_deep(where)) from None


def _items(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def expanded_size(root: Any, where: object, inside: Callable[[Any], Iterable[Any]] = _items) -> int:
    """The values that it would have if all its shared parts were written out."""
    known: dict[int, tuple[int, int]] = {}

    def measure(value: Any, depth: int) -> tuple[int, int]:
        if id(value) not in known:
            if not (parts := inside(value)):
                return 1, 0
            if depth >= DEEPEST:
                raise InputError(_too_deep(where))
            sizes, heights = zip(*(measure(part, depth + 1) for part in parts), strict=True)
            known[id(value)] = 1 + sum(sizes), 1 + max(heights)
        return known[id(value)]

    size, height = measure(root, 0)
    require(height <= DEEPEST, _too_deep(where))
    return size


def _too_deep(where: object) -> str:
    return f"{where} is nested past the limit of {DEEPEST} levels, or contains itself."
