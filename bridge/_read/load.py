"""From any checkpoint, or a live PyTorch module, to a snapshot and a Flax model."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from bridge._files.pickles import lazy_tensor
from bridge._files.safetensors import usable_dtype
from bridge._hints import Hints
from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.detect import detect
from bridge._layouts.fitting import fitted
from bridge._layouts.hugging_face.choice import HUGGING_FACE, Built
from bridge._layouts.hugging_face.family import Family
from bridge._layouts.layout import Config, Layout
from bridge._layouts.reading import Tensors, read_config, refuse_unknown_keys
from bridge._layouts.registry import layout_named
from bridge._layouts.table import Table
from bridge._optimizer.adamw import import_optimizer
from bridge._optimizer.trainer import kept_for_the_way_back
from bridge._read.peft import (
    named_base,
    names_hugging_faces_layers,
    read_adapter_config,
    require_its_base,
    side_files,
    with_adapter,
)
from bridge._read.peft_base import KEY as BASE_KEY
from bridge._read.same_weights import are_the_same
from bridge._read.sources import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    USUAL_NAMES,
    Source,
    download,
    has_weights,
    open_source,
    other_weights,
    step_in,
)
from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.run_folder import RunFolder, find_run
from minillm_jax._checkpoint.snapshot import AnySnapshot, Snapshot
from minillm_jax._data.text.tokenizer import read_sidecars
from minillm_jax._io.hub import is_hub_id
from minillm_jax._io.paths import PathLike, exists, is_local, kind_of, locate
from minillm_jax._io.transfer import local_copy
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.skeleton import check_shapes

if TYPE_CHECKING:
    import torch

M = TypeVar("M", bound=nnx.Module)


@dataclass(frozen=True)
class Opened:
    snapshot: Snapshot
    layout: Layout | None = None
    """None for our own."""
    source: Source | None = None
    tensors: Lazy | None = None
    """As the file has them, under the layout's names."""
    stated: Config = dataclasses.field(default_factory=dict)
    """The file's own config."""
    given: Layout | None = None
    """The layout, if it was named and not detected."""
    why_no_optimizer: str = "The source has no optimizer state"
    also_reads: Sequence[PathLike] = ()

    @property
    def has_optimizer(self) -> bool:
        return bool(self.source.read_training if self.source else self.snapshot.optimizer)

    def with_optimizer(self) -> Snapshot:
        require(self.has_optimizer, f"{self.why_no_optimizer}; leave out --with-optimizer.")
        if self.source is None:
            return self.snapshot
        assert self.source.read_training and self.layout
        training, config = self.source.read_training(), self.snapshot.config
        optimizer, step = import_optimizer(training, self.layout, config, self.source.where)
        if self.source.step not in (None, step):
            log.warning(
                "The weights are of step %d, but the optimizer has taken %d; check that they "
                "belong together.",
                self.source.step,
                step,
            )
        sidecars = self.snapshot.sidecars | kept_for_the_way_back(training)
        return self.snapshot.replace(optimizer=optimizer, step=step, sidecars=sidecars)


@overload
def load(source: PathLike, *, dtype: DTypeLike = ..., into: M, **hints: Any) -> M: ...
@overload
def load(source: PathLike, *, dtype: DTypeLike = ..., **hints: Any) -> Decoder: ...
def load(
    source: PathLike,
    *,
    dtype: DTypeLike = jnp.float32,
    into: nnx.Module | None = None,
    **hints: Any,
) -> nnx.Module:
    """The model in a file, a folder, a run folder or a Hub repository, in whichever layout.

    A run of your own module needs that module as `into`, since no code is stored. The result is a
    copy of it that holds the stored arrays, and `into` is left unchanged.

    What a file does not say comes from `n_heads`, `context_len`, `rope_theta`, `norm_eps` and
    `rope_factor`. `layout` is a name or a `Layout`, in place of the detected one. `ignore_keys` are
    keys of the config to do without. `revision` picks a Hub repository's branch, tag or commit, and
    `step` a run's checkpoint. A LoRA run or a peft adapter comes merged into its base, which `base`
    can name.
    """
    return open_snapshot(source, Hints(**hints), dtype).to_model(into, source)


def from_torch(
    module: "torch.nn.Module | Mapping[str, torch.Tensor]",
    *,
    dtype: DTypeLike = jnp.float32,
    **hints: Any,
) -> Decoder:
    """A copy of a live GPT, PicoDecoder or Hugging Face model, or of a state dict."""
    for name in ("step", "base"):
        require(hints.get(name) is None, f"A live module has no {name}; leave that out.")
    return checked_cast(recognise(live_source(module), Hints(**hints)).snapshot, dtype).to_model()


def open_snapshot(name: PathLike, hints: Hints, dtype: DTypeLike | None) -> AnySnapshot:
    """The arrays of the stock decoder or of any other module."""
    if own_modules_run(name) and (found := _run_at(name, hints)):
        snapshot = found[0].snapshot(found[1])
        if snapshot.config:
            snapshot = snapshot.replace(config=_with_hints(snapshot.config, hints, name))
        else:
            unused = [
                key for key, x in vars(hints).items() if x and key not in ("context_len", "step")
            ]
            require(not unused, f"{name} has no config, so {', '.join(unused)} cannot apply to it.")
        snapshot = snapshot.replace(seq_len=hints.context_len or snapshot.seq_len)
    else:
        snapshot = open_checkpoint(name, hints).snapshot.replace(seq_len=None)
    return snapshot.replace(weights=checked_weights(snapshot.weights, dtype))


def _run_at(name: PathLike, hints: Hints) -> tuple[RunFolder, str] | None:
    found = find_run(locate(name))
    if found is None or hints.step is None:
        return found
    require(found[0].path == locate(name), f"{name} is one checkpoint; leave out --step.")
    return found[0], str(hints.step)


def own_modules_run(name: PathLike) -> RunFolder | None:
    """The run that `name` names, if it is of another module than the stock decoder."""
    found = find_run(locate(name))
    return found[0] if found and found[0].record().module else None


def _with_hints(config: ModelConfig, hints: Hints, where: object) -> ModelConfig:
    unused = [name for name in ("rope_factor", "ignore_keys", "base") if getattr(hints, name)]
    unused += ["layout"] if hints.layout not in (None, "jax") else []
    require(not unused, f"{where} is in the jax layout, so {', '.join(unused)} cannot apply to it.")
    stated = ConfigReader(where, {}, hints)
    for setting in ("n_heads", "rope_theta", "norm_eps"):
        stated.setting(setting, getattr(config, setting))
    return dataclasses.replace(
        config, context_len=stated.setting("context_len", config.context_len)
    )


def open_checkpoint(name: PathLike, hints: Hints) -> Opened:
    """The stock decoder. Headers are read and checked, but no weight until it is wanted."""
    path = locate(name)
    if run := _run_at(name, hints):
        snapshot, record = run[0].snapshot(run[1]).as_stock(), run[0].record()
        opened = Opened(snapshot.replace(config=_with_hints(snapshot.config, hints, name)))
        if record.settings is None:
            return opened
        cause = "trains with its own optimizer=" if record.optimizer else "has frozen weights"
        why = f"Only AdamW's or Muon's state for every weight is carried, and this run {cause}"
        return dataclasses.replace(opened, why_no_optimizer=why)
    layout = layout_named(hints.layout) if hints.layout else None
    hints = dataclasses.replace(hints, layout=layout)  # type: ignore[arg-type]
    if exists(path):
        require(not hints.revision, f"{name} is a path here, so it has no --revision.")
        local = local_copy(path)
    else:
        require(is_hub_id(os.fspath(name)), f"There is no checkpoint at {name}; check the path.")
        require(hints.step is None, "A Hub repository has no --step; see --revision.")
        local = download(os.fspath(name), hints.revision, layout)
    local = local.parent if local.name in (ADAPTER, *ADAPTER_WEIGHTS) else local
    local = step_in(local, hints.step) if local.is_dir() or hints.step is not None else local
    has_factors = any((local / file).exists() for file in ADAPTER_WEIGHTS)
    if (local / ADAPTER).exists() and not has_factors and has_weights(local):
        log.warning("%s has an %s but no adapter's weights, so that is not used.", name, ADAPTER)
    elif (local / ADAPTER).exists():
        return _with_its_adapter(local, dataclasses.replace(hints, revision=None, step=None))
    require(not hints.base, f"{name} is no adapter, so it has no --base.")
    source = open_source(local, layout)
    if not is_local(path) and kind_of(path) == "file":  # Its copy has nothing beside it.
        beside = read_sidecars(path.parent, f"{path.stem}.") or read_sidecars(path.parent)
        source = dataclasses.replace(source, sidecars=beside)
    opened = recognise(source, hints)
    if local.is_dir():
        _refuse_other_weights(opened, local, hints)
    return opened


def _refuse_other_weights(opened: Opened, folder: Path, hints: Hints) -> None:
    """Saving into a folder leaves the files of other names as they were."""
    assert opened.source is not None
    file = opened.source.files[0]
    for other in other_weights(folder, file, any_layout=not hints.layout):
        both = f"{folder} has both {file.relative_to(folder)} and {other.relative_to(folder)}"
        try:
            source = open_source(other)
            is_scaled = any(config.get("use_scaled_rope") for config in source.configs[:1])
            any_factor = dataclasses.replace(hints, rope_factor=1.0 if is_scaled else None)
            weights = recognise(source, any_factor, quietly=True).snapshot.weights
        except InputError as error:
            if other.name not in USUAL_NAMES:  # It may well be no model.
                continue
            raise InputError(
                f"{both}, which cannot be compared ({error}) Name the file that you mean."
            ) from None
        require(
            are_the_same(opened.snapshot.weights, weights),
            f"{both}, whose weights differ; name the file that you mean, or delete the other.",
        )


def _with_its_adapter(folder: Path, hints: Hints) -> Opened:
    config = read_adapter_config(folder, hints.ignore_keys or ())
    skips = hints.ignore_keys or ()
    ignored = tuple(key for key in skips if key not in (*config, BASE_KEY)) or None
    name, hints = hints.base, dataclasses.replace(hints, base=None, ignore_keys=ignored)
    if has_weights(folder) and not name:
        base = recognise(open_source(folder, hints.layout), hints)  # type: ignore[arg-type]
        _refuse_other_weights(base, folder, hints)
        _refuse_another_base(base, folder, config, hints)
    else:
        name = name or named_base(config, folder)
        require(
            (exists(locate(name)) or is_hub_id(name)) and not exists(locate(name) / ADAPTER),
            f"The adapter in {folder} is for {name}, where there is no plain model; give --base.",
        )
        base = open_checkpoint(name, hints)
    if BASE_KEY not in skips:
        require_its_base(folder, base.snapshot, name or folder)
    layout = base.layout
    if layout is None or (not isinstance(layout, Family) and names_hugging_faces_layers(folder)):
        layout = fitted(base.snapshot.replace(optimizer=None), HUGGING_FACE)[1]
    snapshot = with_adapter(base.snapshot, layout, folder, config)
    snapshot = snapshot.replace(sidecars=side_files(folder, config, snapshot.sidecars))
    log.info("The adapter in %s is merged into %s, in float32.", folder, name or "its model")
    return dataclasses.replace(
        base,
        snapshot=snapshot,
        source=base.source and dataclasses.replace(base.source, read_training=None),
        tensors=base.tensors
        and Table(base.layout or layout, snapshot.config).to_theirs(snapshot.weights),
        why_no_optimizer="An adapter's optimizer cannot be carried",
        also_reads=[locate(name)] if name else [],
    )


def _refuse_another_base(own: Opened, folder: Path, config: Config, hints: Hints) -> None:
    """A model that was saved beside its adapter may have it merged in already."""
    stated = config.get("base_model_name_or_path")
    named = Path(str(stated)).expanduser()
    if not stated or named.resolve() == folder.resolve():
        return
    assert own.source is not None
    is_plain = has_weights(named) and not (named / ADAPTER).exists()
    weights, file = own.snapshot.weights, own.source.files[0]
    require(
        is_plain and are_the_same(weights, open_checkpoint(named, hints).snapshot.weights),
        f"{folder} has an adapter for {stated}, and weights of its own that may have it merged in. "
        f"If they have, name {file} alone. Otherwise give that, or {stated}, as --base.",
    )


def live_source(module: "torch.nn.Module | Mapping[str, torch.Tensor]") -> Source:
    where = f"the {type(module).__name__}"
    if isinstance(module, Mapping):
        return Source(where, {name: lazy_tensor(t, name, where) for name, t in module.items()}, [])
    require(hasattr(module, "named_parameters"), f"Expected a PyTorch module, but got {where}.")
    parameters = module.named_parameters(remove_duplicate=False)
    configs = (
        vars(part).get(key) for part in module.modules() for key in ("cfg", "config", "params")
    )
    distinct = {id(config): config for config in configs if config is not None}
    tensors = {name: lazy_tensor(tensor, name, where) for name, tensor in parameters}
    return Source(where, tensors, [_fields(config) for config in distinct.values()])


def recognise(source: Source, hints: Hints, *, quietly: bool = False) -> Opened:
    where, given = source.where, layout_named(hints.layout) if hints.layout else None
    layout, names, config, doubt = detect(
        source.tensors, where, source.configs, source.marks, given
    )
    tensors = {name: source.tensors[key] for key, name in names.items()}
    used = {key: value for key, value in config.items() if key not in (hints.ignore_keys or ())}
    stated = ConfigReader(where, used, hints, layout._usual())
    tied = _tie(tensors, layout, stated)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    ours = read_config(stated, Tensors(layout, shapes, where), tied)
    refuse_unknown_keys(stated, layout)
    table = Table(layout, ours)
    check_shapes(shapes, table.shapes, where)
    unread = [key for key in source.tensors.keys() - names.keys() if key.endswith(".weight")]
    if unread:
        stated.notices.append(
            f"Only the text model in {where} is read, and not {some_of(sorted(unread), 1)}."
        )
    for notice in () if quietly else filter(None, [doubt, *stated.notices]):
        log.warning("%s", notice)
    sidecars = source.sidecars | layout._kept(used)
    snapshot = Snapshot(ours, table.to_ours(tensors), sidecars, source.step)
    return Opened(snapshot, layout, source, tensors, config, given)


def checked_cast(snapshot: Snapshot, dtype: DTypeLike | None) -> Snapshot:
    return snapshot.replace(weights=checked_weights(snapshot.weights, dtype))


def checked_weights(weights: Lazy, dtype: DTypeLike | None) -> Lazy:
    """Each weight, as it is read, is cast to `dtype` and looked over for NaN and infinity."""
    try:
        wanted = None if dtype is None else usable_dtype(jnp.dtype(dtype).name, "dtype", "the call")
    except TypeError:
        raise InputError(
            f"dtype is {dtype!r}; give float32, bfloat16 or float16 by name."
        ) from None

    def read(name: str, weight: LazyArray) -> np.ndarray:
        stored = weight.read()
        with np.errstate(over="ignore"):
            cast = stored if wanted is None else stored.astype(wanted, copy=False)
        if bad := count_not_finite(cast):
            require(
                bad == count_not_finite(stored),
                f"{name} has values too large for {cast.dtype}; choose float32 or bfloat16.",
            )
            log.warning("%s has %d NaN or infinite values.", name, bad)
        return cast

    return {
        name: LazyArray(
            w.shape, w.dtype if wanted is None else wanted, functools.partial(read, name, w)
        )
        for name, w in weights.items()
    }


def count_not_finite(array: np.ndarray) -> int:
    # In blocks, so that there is no second copy of a large matrix.
    blocks = np.array_split(np.atleast_1d(array), 1 + array.size // 2**22)
    finite = (np.isfinite(block.astype(np.float32, copy=False)) for block in blocks)
    return array.size - sum(int(np.count_nonzero(each)) for each in finite)


def _tie(tensors: Lazy, layout: Layout, stated: ConfigReader) -> bool:
    """Whether the head is the embedding. If so, leave only the embedding among the tensors."""
    keys = layout._keys_of("tie_embeddings")
    said = layout.fixed.get("tie_embeddings", stated.first(*keys))
    copies = [tensors[name] for name in (layout.embed, layout.head) if name in tensors]
    if said in (False, 0) or not copies:
        return bool(said)
    same = len(copies) == 1 or _identical(*copies)
    claim = f"says {keys[0]}" if keys else f"is in the {layout.name} layout, which ties its head"
    require(
        same or said is None,
        f"{stated.where} {claim}, but {layout.head} differs from {layout.embed}; "
        + ("set it to false if the head is the model's own." if keys else "see --layout."),
    )
    if same:
        tensors.pop(layout.head, None)
        tensors[layout.embed] = copies[0]
    return same


def _identical(first: LazyArray, second: LazyArray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    bits = f"uint{8 * first.dtype.itemsize}"
    return np.array_equal(first.read().view(bits), second.read().view(bits))


def _fields(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if hasattr(config, "to_diff_dict"):
        tied = getattr(config, "tie_word_embeddings", None)
        return Built(config.to_diff_dict(), tie_word_embeddings=tied)
    values = {name: getattr(config, name, None) for name in dir(config) if name[0] != "_"}
    return {name: value for name, value in values.items() if not callable(value)}
