"""The settings that change a preset's `ModelConfig`: one for each of its fields, made from it."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import docstring_parser
import tyro

from minillm_jax._model.config import ModelConfig
from minillm_jax._train.settings.declare import OnResume

RENAMED = {"init": "weight_init"}  # --init names a checkpoint.
FIELD_OF = {RENAMED.get(x.name, x.name): x.name for x in dataclasses.fields(ModelConfig)}
"""From each of these settings to the field that it sets."""


def _words(metavar: str, nargs: Any) -> Any:
    """The flag's words are left as they are, for pydantic to read as it reads a file's."""
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=nargs,
        metavar=metavar,
        instance_from_str=tuple,
        is_instance=lambda _: True,
        str_from_instance=lambda _: ["None"],
    )


SPELLINGS = {
    "rope_scaling": _words("[NAME=VALUE ...]", "*"),
    "rope_layers": _words("[BOOL ...]", "*"),
}


def _setting(field: dataclasses.Field[Any], helps: Mapping[str, str | None]) -> tuple[Any, ...]:
    marks = [OnResume.FIXED, tyro.conf.arg(help=helps.get(field.name))]
    marks += [SPELLINGS[field.name]] if field.name in SPELLINGS else []
    return RENAMED.get(field.name, field.name), Annotated[field.type | None, *marks], None  # type: ignore[operator]


_HELPS = {x.arg_name: x.description for x in docstring_parser.parse_from_object(ModelConfig).params}
_Fields: Any = dataclasses.make_dataclass(
    "Fields",
    [_setting(field, _HELPS) for field in dataclasses.fields(ModelConfig)],
    frozen=True,
    kw_only=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(_Fields):
    """The model's config. What is left out follows the preset or the checkpoint."""


def model_changes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ModelConfig` that some settings give."""
    return {field: settings[name] for name, field in FIELD_OF.items() if name in settings}


def as_settings(config: ModelConfig | None) -> dict[str, Any]:
    return {name: getattr(config, field, None) for name, field in FIELD_OF.items()}
