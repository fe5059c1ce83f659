"""From their config and their tensors' shapes to a `ModelConfig`, with no key left unexplained."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.layout import EACH_EXPERT, ROUTER, Layout
from minillm_jax._base.errors import InputError, require, some_of, validated
from minillm_jax._base.types import Shape
from minillm_jax._model.config import ModelConfig

SETTINGS = ("context_len", "rope_theta", "norm_eps")
"""With `n_heads`, those that no shape tells and a flag can."""

# Many scripts keep one config for the model and for its training.
OF_A_TRAINER = re.compile(
    r"(.*_)?(lr|learning_rate|batch_size|steps|iters|epochs|warmup.*|weight_decay|betas?\d?|seed"
    r"|optim(izer)?|sched(uler?)?|grad(ient)?_.*|clip_.*|loss_scale|checkpoint.*|dir|path|device"
    r"|dtype|precision|compile|workers|data(set)?|wandb.*|run_name|(log|eval|save)_.*)"
)
DROPOUT = re.compile(r".*(dropout|pdrop|drop_rate).*")
OF_A_MODEL = re.compile(
    r"(.*_)?(rope|rotary|alibi|pos(ition(al)?)?|window|sliding|act|activation|gelu|norm|eps|bias"
    r"|(soft)?cap(ping)?|scal(e|ing|ar)|mult(iplier)?|attn|attention|causal|parallel|residual"
    r"|experts?|moe|logits?|emb(ed(dings?)?)?)(_.*)?"
)


@dataclass(frozen=True)
class Tensors:
    """What the shapes tell, under the layout's names."""

    layout: Layout
    shapes: Mapping[str, Shape]
    where: object = "the module"

    def n_layers(self) -> int:
        pattern = re.compile(rf"{re.escape(self.layout.layers)}\.(\d+)\..*")
        return 1 + max((int(m[1]) for m in map(pattern.fullmatch, self.shapes) if m), default=0)

    def has(self, ours: str) -> bool:
        return any(name in self.shapes for name in self._holding(ours))

    def matrix(self, name: str) -> Shape:
        shape = self.shapes.get(name)
        if shape is None or len(shape) != 2:
            fault = "missing" if shape is None else f"of shape {shape}, not a matrix"
            raise InputError(f"The tensor {name} in {self.where} is {fault}; save the whole model.")
        return shape

    def columns(self, ours: str) -> int:
        [name] = self._holding(ours)
        is_a_stack = len(self.shapes.get(name, ())) == 3 and ours.startswith("ffn.")
        return self.shapes[name][2] if is_a_stack else self.matrix(name)[1]

    def n_experts(self) -> int:
        return self.matrix(*self._holding(ROUTER))[0] if self.has(ROUTER) else 0

    def key_rows(self) -> int:
        names = self._holding("attention.q", "attention.k", "attention.v")
        return (sum(self.matrix(name)[0] for name in names) - self.columns("attention.out")) // 2

    def _holding(self, *ours: str) -> list[str]:
        rows = self.layout._rows
        names = (name.replace(EACH_EXPERT, "0") for name in rows if set(ours) & set(rows[name]))
        return [f"{self.layout.layers}.0.{name}" for name in names]


def read_config(stated: ConfigReader, tensors: Tensors, tied: bool) -> ModelConfig:
    """The config comes before the shapes, so that one that disagrees with them is found out."""
    layout, where = tensors.layout, f"The config of {stated.where}"
    said = _not_null({name: stated.first(*layout._keys_of(name)) for name in layout.keys})
    fields = {**layout.fixed, **said, "tie_embeddings": tied}
    fields["n_heads"] = _setting(stated, layout, "n_heads", said)
    fields |= _sizes(tensors, fields, where)
    if layout.read_config:
        try:
            said |= (more := _not_null(layout.read_config(stated, dict(fields))))
        except (TypeError, KeyError, IndexError, AttributeError, ArithmeticError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"{where} does not fit the {layout.name} layout ({cause}).") from error
        fields |= more
    fields |= {name: _setting(stated, layout, name, said) for name in SETTINGS}
    require(
        not fields["n_experts"] or "experts_per_token" in {*fields, *layout.defaults},
        f"{where} does not say how many experts a token goes through, and the weights cannot tell.",
    )
    for name in layout.defaults.keys() - fields.keys():
        fields[name] = layout.defaults[name]
        stated.notices.append(f"{stated.where} has no {name}, so it is taken to be {fields[name]}.")
    require(
        stated.hints.rope_factor is None or "rope_factor" in stated.hints_used,
        f"{stated.where} leaves no factor of RoPE open; leave out --rope-factor.",
    )
    return validated(ModelConfig, fields, where)


def _setting(stated: ConfigReader, layout: Layout, name: str, said: Mapping[str, Any]) -> Any:
    if name not in layout.fixed:
        return stated.setting(name, said.get(name), layout.defaults.get(name))
    given = (getattr(stated.hints, name), said.get(name), layout.fixed[name])  # A fork has others.
    return next(value for value in given if value is not None)


def _sizes(tensors: Tensors, fields: Mapping[str, Any], where: str) -> dict[str, Any]:
    def head_dim() -> int:
        width = tensors.columns("attention.out")
        return 0 if width == sizes["d_model"] else width // fields["n_heads"]

    def norm_place() -> str:
        before, after = tensors.has("attention_norm"), tensors.has("attention_post_norm")
        return "before" if not after else "both" if before else "after"

    shown = {
        "vocab_size": lambda: tensors.matrix(tensors.layout.embed)[0],
        "d_model": lambda: tensors.matrix(tensors.layout.embed)[1],
        "n_layers": tensors.n_layers,
        "ffn_dim": lambda: tensors.columns("ffn.down"),
        "head_dim": head_dim,
        "n_kv_heads": lambda: (
            fields["n_heads"] * tensors.key_rows() // max(tensors.columns("attention.out"), 1)
        ),
        "qkv_bias": lambda: tensors.has("attention.q_bias"),
        "qk_norm": lambda: tensors.has("attention.q_norm"),
        "norm_place": norm_place,
        "n_experts": tensors.n_experts,
    }
    sizes: dict[str, Any] = {}
    for name, find in shown.items():
        sizes[name] = fields[name] if name in fields else find()
    checked = {name: sizes[name] for name in list(shown)[:6]} | {"n_heads": fields["n_heads"]}
    config = validated(ModelConfig, checked | {"context_len": 1}, where)
    return sizes | {name: getattr(config, name) for name in checked}


def refuse_unknown_keys(stated: ConfigReader, layout: Layout) -> None:
    """After the config has been read."""
    unknown = [
        key
        for key, value in stated.config.items()
        if key not in stated.looked_up and not is_harmless(layout, key, value)
    ]
    if "model_type" not in stated.config and any(map(OF_A_TRAINER.fullmatch, unknown)):
        unknown = [key for key in unknown if not OF_A_TRAINER.fullmatch(key)]
        if doubtful := [key for key in unknown if not OF_A_MODEL.fullmatch(key)]:
            stated.notices.append(
                f"In {stated.where}, {some_of(doubtful)} are taken for settings of the "
                "training, with no say in the logits."
            )
        unknown = [key for key in unknown if key not in doubtful]
    if unknown:
        raise unknown_keys({key: stated.config[key] for key in unknown}, stated.where)


def unknown_keys(values: Mapping[str, Any], where: object) -> InputError:
    found = ", ".join(f"{key} {value!r:.60}" for key, value in values.items())
    return InputError(
        f"{where} has {found}, which may change the model's function in a way that the decoder "
        f"does not compute. If it does not, give --ignore-keys {' '.join(values)} (ignore_keys= in "
        "Python) to `minillm convert`; `minillm parity` takes that too, and checks it."
    )


def is_harmless(layout: Layout, key: str, value: Any) -> bool:
    if key in layout.neutral:
        return value is None or value == layout.neutral[key]
    if value == 0 and DROPOUT.fullmatch(key):
        return True
    return value is None or value in ([], {}) or matches(key, layout.harmless)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _not_null(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
