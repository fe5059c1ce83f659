"""What a layout is: a table from its tensors to our weights, and its way of spelling a config."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from bridge._layouts.plain_tokenizer import with_whole_tokenizer
from minillm_jax._base.errors import require, require_known
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import Sidecars
from minillm_jax._model.config import ModelConfig
from minillm_jax._train.settings.recipe import Recipe

Config = Mapping[str, Any]
Fields = Mapping[str, Any]
"""Some of a `ModelConfig`'s, by name."""

MATRICES = (
    *("attention.q", "attention.k", "attention.v", "attention.out"),
    *("ffn.gate", "ffn.up", "ffn.down"),
)
ROUTER, EACH_EXPERT = "ffn.router", "*"
VECTORS = (
    *("attention_norm", "attention_post_norm", "ffn_norm", "ffn_post_norm"),
    *("attention.q_bias", "attention.k_bias", "attention.v_bias"),
    *("attention.q_norm", "attention.k_norm"),
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """How some PyTorch code names and stores the decoder. It serves for reading and for writing.

    A field of `ModelConfig` that the layout does not mention follows from the tensors, or else has
    its default. A model is written only if reading it back would give the same function.
    """

    name: str
    embed: str
    """The name of the embedding's tensor. `norm` is the final norm's, and `head` the head's."""
    layers: str
    """What comes before a layer's number, such as "blocks"."""
    layer: Mapping[str, str | tuple[str, ...]]
    """From what comes after it to our weight, or to several whose rows that tensor stacks.

    In the order of `parameters()`, by which PyTorch numbers its optimizer's state. A `*` stands
    for an expert's number, where each has tensors of its own.
    """
    norm: str
    head: str
    interleaved: bool
    """Whether RoPE pairs (even, odd) rows. We pair the two halves of a head."""
    qkv_by_group: bool = False
    """Whether a fused q, k and v go by KV head: its query heads, its key and its value."""
    buffers: tuple[str, ...] = ()
    """Patterns, such as "*.mask", for stored tensors that are no weights."""

    keys: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """From a field of `ModelConfig` to its key in their config, or keys. The first is written."""
    fixed: Fields = field(default_factory=dict)
    """Fields that their code sets. A `head_dim` or `n_kv_heads` of 0 follows the heads."""
    defaults: Fields = field(default_factory=dict)
    """What their code takes if its config lacks the key. Falling back on one gives a notice."""
    harmless: tuple[str, ...] = ()
    """Patterns for the keys of their config that have no say in the logits."""
    neutral: Config = field(default_factory=dict)
    """Keys that must have this value if they are there. Any other key is refused, unless null."""
    read_config: Callable[[Any, Fields], Fields] | None = None
    """More fields, from their config and the sizes. A key that this looks up counts as known."""
    write_config: Callable[[ModelConfig], Config] | None = None
    """More keys."""

    files: tuple[str, str] | None = None
    """A folder's weights (.safetensors or a pickle) and config (.json or .yaml).

    Without them it is one `torch.save` file, with "model" and "config".
    """
    module: Callable[[Any], Any] | None = None
    """Builds their module from an object that has the config's keys, for checks of parity."""

    _head_is_first: ClassVar[bool] = False
    """In `parameters()`."""
    _is_sharded: ClassVar[bool] = False
    _is_for_trainer: ClassVar[bool] = False
    """Whether transformers' Trainer can take a run on from its folder."""
    _own_recipe: ClassVar[Recipe | None] = None
    """The schedule of its own trainer, whose files do not state it."""

    def __post_init__(self) -> None:
        where, ours = f"The layout {self.name}", [x for row in self._rows.values() for x in row]
        require_known(ours, (*MATRICES, ROUTER, *VECTORS), where, "weight")
        lacking = [name for name in MATRICES if name not in ours]
        require(not lacking, f"{where} has no tensor for {', '.join(lacking)}; add that to layer.")
        twice = sorted({name for name in ours if ours.count(name) > 1})
        require(not twice, f"{where} has several tensors for {', '.join(twice)}; keep one.")
        known = [one.name for one in dataclasses.fields(ModelConfig)]
        require_known([*self.keys, *self.fixed, *self.defaults], known, where, "field")
        for name in ("buffers", "harmless", "files"):
            require(not isinstance(getattr(self, name), str), f"{where} needs a tuple as {name}.")
        if self.files:
            weights, config = self.files
            require(
                re.fullmatch(r"[^/]+\.(safetensors|pt|pth|bin|ckpt)", weights)
                and re.fullmatch(r"[^/]+\.(json|yaml)", config),
                f'{where} has the files {self.files}; give two, like ("model.pt", "config.json").',
            )

    @property
    def _rows(self) -> dict[str, tuple[str, ...]]:
        return {theirs: _several(ours) for theirs, ours in self.layer.items()}

    def _keys_of(self, name: str) -> tuple[str, ...]:
        return _several(self.keys.get(name, ()))

    # The rest is what a built-in layout overrides.

    def _variants(self, sidecars: Sidecars) -> Sequence["Layout"]:
        """The tables that are written under this name, in the order in which a model tries them."""
        return (self,)

    def _spellings(self) -> Sequence["Layout"]:
        """The tables that are read under this name."""
        return self._variants({})

    def _in_memory(self) -> Sequence["Layout"]:
        """The tables that this file's module, and so its optimizer, may have. Today's is first."""
        return (self,)

    def _in_a_folder(self) -> "Layout":
        """The table of a weights' file that most programs read."""
        return self

    def _variant_for(self, config: Config, likeliest: Sequence["Layout"]) -> "Layout":
        """`likeliest` are the spellings that name most of the tensors."""
        return likeliest[0]

    def _own_config(self, configs: Sequence[Config]) -> Config:
        """Among those that were found, the model's."""
        own = (one for one in configs if one.keys() & set(self._keys_of("n_heads")))
        return next(own, configs[0] if configs else {})

    def _is_signed(self, config: Config, marks: Collection[str]) -> bool:
        """Whether a checkpoint is surely this layout's, and not another's with the same names.

        `marks` are the names of its files, and of the entries in them.
        """
        return bool(self.files and self.files[1] in marks)

    def _usual(self) -> Config:
        """Their keys' values where a config has none, if that needs no notice."""
        return {}

    def _kept(self, config: Config) -> Sidecars:
        """What travels with the model, for the day that it is written back."""
        return {}

    def _prepared(self, snapshot: Snapshot) -> Snapshot:
        """Before it is fitted."""
        return snapshot

    def _config(self, config: ModelConfig, sidecars: Sidecars) -> dict[str, Any]:
        plain = {self._keys_of(name)[0]: getattr(config, name) for name in self.keys}
        return plain | dict(self.write_config(config) if self.write_config else {})

    def _config_object(self, snapshot: Snapshot, stated: Config) -> Any:
        """For `module`. `stated` is the checkpoint's own config, if it is in this layout."""
        of_a_fork = {name: getattr(snapshot.config, name) for name in ("rope_theta", "norm_eps")}
        return SimpleNamespace(**of_a_fork | self._config(snapshot.config, snapshot.sidecars))

    def _file_content(self, snapshot: Snapshot, tensors: Lazy) -> dict[str, Any]:
        content = {"model": tensors, "config": self._config(snapshot.config, snapshot.sidecars)}
        return content | ({"step": snapshot.step} if snapshot.optimizer else {})

    def _folder_content(
        self, snapshot: Snapshot, tensors: Lazy
    ) -> tuple[Lazy, dict[str, Any], Sidecars]:
        """The tensors under their stored names, the config, and the other files."""
        files = with_whole_tokenizer(snapshot.sidecars)
        return tensors, self._config(snapshot.config, snapshot.sidecars), files

    def _unsaid(self, config: ModelConfig) -> dict[str, Any]:
        """The hints, beyond the usual settings, that its files have no place for."""
        return {}

    def _add_records(self, folder: Path, snapshot: Snapshot) -> None:
        """Writes the records of the snapshot's run that the layout's own tools read."""


def _several(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
