"""The PyTorch tensors that a mapping reads: a module's, a state dict's, or those in files."""

import collections
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bridge._files.safetensors import read_safetensors
from bridge._match.names import indexed
from bridge._match.stored_names import StoredAs, as_loaded, pieces_of
from bridge._read.sources import read_shards
from minillm_jax._base.errors import require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._io.documents import read_json
from minillm_jax._io.hub import fetch, is_hub_id
from minillm_jax._io.paths import PathLike, exists, locate
from minillm_jax._io.transfer import local_copy

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    tensors: Lazy
    """Only the floats."""
    canonical: dict[str, str]
    """A tied tensor has several names, and goes by the first."""
    parameters: list[str] | None = None
    """Only a module can tell them from buffers."""
    numbers: Callable[[list[str]], dict[str, int]] = lambda _: {}
    """What is stated about the layers of those tensors, such as their number of heads."""
    files: Sequence[Path] = ()

    @classmethod
    def of(cls, source: Any) -> "Source":
        if isinstance(source, str | os.PathLike):
            return _of_files(source)
        if isinstance(source, Mapping):
            return _of_state(source)
        require(
            hasattr(source, "named_parameters"),
            "Expected a PyTorch module, a state dict, or a safetensors file or folder, not a "
            f"{type(source).__name__}.",
        )
        module = getattr(source, "_orig_mod", source)
        state = _of_state({k: v for k, v in module.state_dict().items() if hasattr(v, "shape")})
        parameters = [name for name, _ in module.named_parameters() if name in state.tensors]
        numbers = functools.partial(_stated_numbers, module)
        return cls(state.tensors, state.canonical, parameters, numbers)

    def __contains__(self, name: str) -> bool:
        whole, index = indexed(name)
        return whole in self.tensors and (
            index is None or index < (*self.tensors[whole].shape, 0)[0]
        )

    def __getitem__(self, name: str) -> LazyArray:
        whole, index = indexed(name)
        tensor = self.tensors[whole]
        if index is None:
            return tensor
        return LazyArray(tensor.shape[1:], tensor.dtype, lambda: tensor.read()[index])

    def under(self, wanted: set[str], tied: Mapping[str, str], stored_as: StoredAs) -> "Source":
        """With the names that the module had: a file may lack its prefix, or a tied name."""
        if self.parameters is not None:
            return self
        pieces = {name: rule for name in wanted if (rule := pieces_of(name, stored_as))}
        wanted = wanted | {x.replace("*", "0") for rule in pieces.values() for x in rule.torch}

        def found(change: tuple[str, str]) -> int:
            return sum(change[1] + key.removeprefix(change[0]) in wanted for key in self.tensors)

        prefixes = (
            {name.partition(".")[0] + "." for name in one} for one in (self.tensors, wanted)
        )
        theirs, ours = map(sorted, prefixes)
        changes = [("", ""), *((x, "") for x in theirs), *(("", x) for x in ours)]
        old, new = max(changes, key=found)
        rivals = [x for x in theirs if old and found((x, "")) == found((old, new))]
        require(
            not rivals[1:],
            f"The tensors are there twice, under {' and '.join(rivals)}; give a state dict of the "
            "ones that you mean.",
        )
        names = {k: k if k in wanted else new + k.removeprefix(old) for k in self.tensors}
        tensors = {names[key]: tensor for key, tensor in self.tensors.items()}
        canonical = {names[key]: names[first] for key, first in self.canonical.items()}
        tensors = as_loaded(tensors, pieces)
        canonical = {name: canonical.get(name, name) for name in tensors}
        for alias, first in tied.items():
            if first not in tensors and alias in tensors:
                tensors[first], canonical[first] = tensors[alias], canonical[alias]
        return replace(self, tensors=tensors, canonical=canonical)

    def is_a_copy(self, name: str, of: set[str]) -> bool:
        """As a tied tensor is in a file that has both its names."""
        tensor = self.tensors[name]
        alike = (self.tensors[one] for one in of if self.tensors[one].shape == tensor.shape)
        return len(tensor.shape) > 1 and any(np.array_equal(x.read(), tensor.read()) for x in alike)


def _of_state(state: Mapping[str, Any]) -> Source:
    tensors, first_names, canonical = {}, dict[Any, str](), {}
    for name, tensor in state.items():
        require(
            hasattr(tensor, "shape"),
            f"The state dict's {name} is a {type(tensor).__name__}; give the tensors alone.",
        )
        read: Callable[[], np.ndarray] = functools.partial(np.asarray, tensor)
        identity, kind = id(tensor), str(tensor.dtype).removeprefix("torch.")
        if hasattr(tensor, "data_ptr"):
            from bridge._files.tensors import on_host

            require(not tensor.is_meta, f"{name} is on the meta device, and has no values.")
            read = functools.partial(on_host, tensor)
            identity = hash((tensor.data_ptr() or name, tensor.shape, tensor.stride()))
        if "float" in kind:
            tensors[name] = LazyArray(tuple(tensor.shape), np.dtype(kind), read)
            canonical[name] = first_names.setdefault(identity, name)
    return Source(tensors, canonical)


def _of_files(source: PathLike) -> Source:
    if isinstance(source, str) and is_hub_id(source):
        path = fetch(source, None, ["config.json", "model*.safetensors", INDEX])
    else:
        require(exists(locate(source)), f"There is nothing at {source}; check the path.")
        path = Path(local_copy(locate(source)))
    if path.is_dir():
        usual = [path / name for name in (WHOLE, INDEX) if (path / name).exists()]
        found = (
            usual or sorted(path.glob("*.safetensors.index.json")) or [*path.glob("*.safetensors")]
        )
        require(
            len(found) == 1,
            f"{source} has {len(found) or 'no'} sets of safetensors weights; name the file, or the "
            "index of the shards, that you mean.",
        )
        [path] = found
    require(
        path.suffix in (".safetensors", ".json"),
        f"{source} is not safetensors. For a pickle, give torch.load(path, mmap=True) in Python.",
    )
    read = functools.partial(read_safetensors, only_floats=True)
    tensors = read_shards(path, read) if path.suffix == ".json" else read(path)
    config = read_json(beside) if (beside := path.parent / "config.json").exists() else {}
    shards = read_json(path)["weight_map"].values() if path.suffix == ".json" else ()
    files = [path, *(path.parent / name for name in {*shards})]
    return Source(tensors, {x: x for x in tensors}, None, lambda _: _about_heads(config), files)


def _about_heads(config: Any) -> dict[str, int]:
    stated = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    return {name: n for name, n in stated.items() if "head" in str(name) and type(n) is int}


def _stated_numbers(module: Any, tensors: list[str]) -> dict[str, int]:
    """The integers of the attention around each tensor, and what the configs say about heads."""
    numbers = collections.defaultdict(set)
    for tensor in tensors:
        path = tensor.split(".")[:-1]
        for depth in range(len(path) + 1):
            part = module.get_submodule(".".join(path[:depth]))
            about_heads = _about_heads(getattr(part, "config", getattr(part, "cfg", None)))
            is_near = depth >= len(path) - 1 and type(part).__name__ != "Linear"
            for name, number in (about_heads | (vars(part) if is_near else {})).items():
                if type(number) is int:
                    numbers[name].add(number)
    return {name: min(found) for name, found in sorted(numbers.items()) if len(found) == 1}
