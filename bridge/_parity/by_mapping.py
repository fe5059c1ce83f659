"""`convert --mapping`: from safetensors to a port's stored weights, holding neither model."""

from collections.abc import Collection
from typing import Any

import jax
from flax import nnx

from bridge._compare.sides.tree import Tree
from bridge._layouts.rule import Sizes
from bridge._match.mapping import load_mapping
from bridge._parity import stored
from bridge._parity.named import Named
from bridge._write.save import with_tokenizer, write
from minillm_jax._base.errors import InputError, require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._model.skeleton import Skeleton, named_arrays
from minillm_jax._model.traits import decoder_config, what_differs


def convert_by_mapping(
    source: str,
    dest: str,
    mapping: str,
    module: str,
    *,
    sizes: Sizes | None,
    ignore_keys: Collection[str],
    tokenizer: str | None,
    force: bool,
) -> None:
    rules, named = load_mapping(mapping), Named(0, module=module)
    holder = _without_values(named)
    is_one_file, reads = dest.endswith(".safetensors"), [source, mapping, *named.files]
    require(
        is_one_file or isinstance(holder, nnx.Module),
        "Only an NNX module makes a checkpoint folder; end DEST in .safetensors.",
    )
    require(not (is_one_file and tokenizer), "A .safetensors file has no place for a tokenizer.")
    conversion = rules._conversion(source, Tree.of(holder), sizes, ignore_keys)
    reads += map(str, conversion.source.files)
    arrays = conversion.lazy()
    arrays |= _own_arrays(named, [name for name in _arrays(holder) if name not in arrays])
    if is_one_file:
        stored.save_weights(
            {name: arrays[name] for name in Tree.of(holder).weights}, dest, force, reads
        )
        return
    skeleton = Skeleton.of(holder)
    snapshot = Snapshot(
        decoder_config(holder),
        {name: arrays[name] for name in skeleton.weights},
        variables={name: arrays[name] for name in skeleton.variables},
        differs=what_differs(holder),
    )
    write(with_tokenizer(snapshot, tokenizer), dest, "jax", force, reads)


def _without_values(named: Named) -> Any:
    """The port's module or params, with shapes for arrays unless its maker cannot be traced."""
    made: list[Any] = []

    def arrays() -> dict[str, Any]:
        made.append(named.port().holder)
        return _arrays(made[0])

    try:
        shapes = jax.eval_shape(arrays)
    except InputError:
        return named.port().holder
    [holder] = made
    if isinstance(holder, nnx.Module):
        return Skeleton.of(holder).fill(shapes)
    return Tree.of(holder).filled(shapes)


def _own_arrays(named: Named, names: list[str]) -> Lazy:
    """Those that come from no tensor. Under jit, the others are never made."""

    def arrays() -> dict[str, Any]:
        made = _arrays(named.port().holder)
        return {name: made[name] for name in names}

    try:
        own = jax.jit(arrays)() if names else {}
    except InputError:
        own = arrays()
    return {name: LazyArray.of(array) for name, array in own.items()}


def _arrays(holder: Any) -> dict[str, Any]:
    return named_arrays(holder) if isinstance(holder, nnx.Module) else Tree.of(holder).weights
