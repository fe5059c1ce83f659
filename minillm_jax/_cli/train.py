from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bridge._hints import Hints
from minillm_jax._cli._common import parse, typed, use_compilation_cache
from minillm_jax._train.settings.config import TrainConfig
from minillm_jax._train.settings.declare import names
from minillm_jax._train.settings.parse import checked, read_settings

if TYPE_CHECKING:
    from minillm_jax._checkpoint.snapshot import AnySnapshot


@dataclass(frozen=True, kw_only=True)
class Train(TrainConfig):
    """Train a model, fine-tune one, or resume a run.

    Settings come from the preset, then --config, then flags. A resumed run remembers its own.
    """

    config: str | None = None
    """A TOML file whose keys are these flags, or a YAML file of pico-train's."""


command = Train


def with_config_file(flags: dict[str, Any]) -> dict[str, Any]:
    path = flags.pop("config", None)
    flags = checked(flags, "The flags")
    if path is None:
        return flags
    is_picos = path.lower().endswith((".yaml", ".yml"))
    if is_picos:
        from minillm_jax._cli._pico_config import read_pico_config
    from_file = read_pico_config(path, flags) if is_picos else read_settings(path)
    if flags.get("scale_schedule") and "warmup_steps" in flags:  # That one is meant as typed.
        from_file.pop("schedule_steps", None)
    for either in ({"init", "preset"}, {"steps", "epochs"}):  # A flag replaces the file's choice.
        if either & flags.keys():
            from_file = {name: value for name, value in from_file.items() if name not in either}
    return from_file | flags


def open_init(given: Mapping[str, Any]) -> "AnySnapshot | None":
    from bridge._read.load import open_snapshot

    if "init" not in given:
        return None
    hints = Hints(**{name: given[name] for name in names(Hints) if name in given})
    return open_snapshot(given["init"], hints, None)


def main(arguments: Sequence[str]) -> None:
    given = with_config_file(typed(parse(Train, "train", arguments), arguments))
    from minillm_jax._train.cluster import leaving_together
    from minillm_jax._train.train import launch

    use_compilation_cache()
    with leaving_together():
        launch(given, open_init=lambda: open_init(given))
