"""A new run that goes on from another's checkpoint, with some settings changed.

The other run is only read. A cool-down is a branch with one particular schedule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from minillm_jax._base.errors import InputError, require, writing
from minillm_jax._checkpoint.checkpoint import Checkpoint
from minillm_jax._checkpoint.run_folder import RECORD, WEIGHTS, RunFolder, find_run
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._data.store.store import HEADER, whole_header
from minillm_jax._io.paths import (
    children,
    files_under,
    holds,
    locate,
    make_folder,
    read_bytes,
    remove,
    sync,
    write_whole,
)
from minillm_jax._io.transfer import upload
from minillm_jax._model.config import FREE_TO_CHANGE
from minillm_jax._train import hosts
from minillm_jax._train.settings.config import BatchConfig, DataConfig, TrainConfig
from minillm_jax._train.settings.declare import names
from minillm_jax._train.settings.recipe import LENGTHS, SCHEDULE, Recipe, choose_recipe
from minillm_jax._train.setup.resume import with_remembered
from minillm_jax._train.state import TrainState, restored
from minillm_jax._train.trainee import Trainee

FLAGS = ("branch_from", "cooldown_from")
OF_THE_TOKENS = {*names(DataConfig)} - {"shuffle", "separate_documents"}
MAY_CHANGE = {*names(DataConfig), *names(BatchConfig), *names(Recipe), *FREE_TO_CHANGE, *FLAGS}
MAY_CHANGE |= {"seed", "dpo_beta", "precision", "eval_sequences", "dynamics_sequences"}
MAY_CHANGE -= {"optimizer"}
OR_INIT = "or start from its weights alone with --init"
USUAL_SHARE = 0.25  # Of the steps before a cool-down, and so a fifth of them all.


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a branch starts from."""

    name: str
    run: RunFolder
    checkpoint: Checkpoint
    record: RunRecord

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Origin | None":
        if (name := _named(given)) is None:
            return None
        if (found := find_run(locate(name))) is None:
            raise InputError(f"{name} is no run of ours; branch from RUN/checkpoints/STEP.")
        run, which = found
        require(
            which != "base" and run.record().data, f"{name} has not trained; give it as --init."
        )
        return cls(name, run, run.checkpoint(which), run.record())

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def settings(self) -> dict[str, Any]:
        return {name: x for name, x in (self.record.settings or {}).items() if x is not None}

    def has_read(self, names: Sequence[str]) -> bool:
        """Whether it trained on any source of these names."""
        return any(str(locate(name)) in self.settings["data"] for name in names)

    def inherited(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its settings with those that are given, but for the total of steps."""
        others = {name: x for name, x in given.items() if name not in MAY_CHANGE}
        is_laid_out_alike = not given.keys() & {*OF_THE_TOKENS, *names(BatchConfig), "precision"}
        devices, where = jax.device_count() * is_laid_out_alike, self.run.path / RECORD
        stored = with_remembered(others, self.record, devices, where, f"to branch, {OR_INIT}")
        stale = {"steps", "scale_schedule", *FLAGS}
        stale |= {"data_weights"} if "data" in given else set()
        stale |= {"text_column", "columns"} if given.keys() & {"text_column", "columns"} else set()
        stale |= {"validation_data"} if given.get("validation_fraction") else set()
        if stored.get("dpo_beta") and "data" in given and not self.has_read(given["data"]):
            stale.add("seq_len")  # It was that of the longest of the old pairs.
        ahead = tuple(x for x in stored.get("save_at", ()) if x == "log" or int(x) > self.step)
        kept = {name: x for name, x in stored.items() if name not in stale}
        return kept | {"save_at": ahead} | dict(given)

    def with_schedule(self, values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The old one goes on if it lasts and nothing asks for another. A new one begins here."""
        step, before = self.step, self.settings
        # The length of an epoch is not known until the data is open.
        steps = values.get("steps") or (step + 1 if "epochs" in given else None)
        starts_dpo = "dpo_beta" in values and "dpo_beta" not in before
        if "cooldown_from" in given:
            require(
                not starts_dpo or "lr" in given,
                f"A cool-down keeps the learning rate of {self.name}, and DPO needs a far lower "
                "one; give it as --branch-from.",
            )
            return {**values, **self._cooling(steps, given)}
        steps = steps or before["steps"]
        end = given.get("schedule_steps", steps)
        require(
            min(steps, end) > step,
            f"{self.name} is at step {step:,}, so the branch would end before it began. Give "
            "--steps, the total with those before the branch, or --epochs.",
        )
        if "schedule" not in before:  # The optimizer has its own.
            return {**values, "steps": steps}
        lasts = steps <= max(before["steps"], before["schedule_steps"])
        if (lasts or before["schedule"] == "constant") and not (
            starts_dpo or given.keys() & SCHEDULE
        ):
            return {**values, "steps": steps}
        stale = {*LENGTHS, "lr"} if starts_dpo else {*LENGTHS}
        stale |= {"final_lr_fraction"} if values["schedule"] != before["schedule"] else set()
        kept = {name: x for name, x in values.items() if name in given or name not in stale}
        _, recipe = choose_recipe(
            kept | dict.fromkeys(("steps", "schedule_steps"), end - step), None
        )
        is_warm = self._rate >= recipe.lr and not starts_dpo
        return {**values, **vars(recipe), "steps": steps, "schedule_steps": end} | {
            "warmup_start": given.get("warmup_start", step),
            "warmup_steps": given.get("warmup_steps", 0 if is_warm else recipe.warmup_steps),
        }

    def state(self, blank: TrainState, model: Trainee) -> TrainState:
        """If DPO begins with the branch, its reference is a copy of the checkpoint's weights."""
        base, changing = blank.parted(model.constants)
        state = restored(self.checkpoint.folder, changing)
        weights = dict(state.weights)
        if self.settings.keys() & {"lora_rank", "dpo_beta"}:
            with hosts.all_or_fail():
                stored = self.run.base(of=self.checkpoint)
            weights |= restored(stored.folder, base.parted(stored.lazy(WEIGHTS))[0]).weights
        new = {
            name: jnp.copy(weights[x]) for name, x in model.copies.items() if name not in weights
        }
        return state._replace(weights=weights | new)

    def copy_tokens(self, run_dir: RunFolder) -> None:
        """Those that the run made from raw files, which may be gone."""
        for name in ("tokens", *(f"sets/{x}" for x in children(self.run.path / "sets"))):
            if whole_header(self.run.path / name):
                with writing(f"The branch {run_dir.path}"):
                    _copy_store(self.run.path / name, run_dir.path / name)

    @property
    def _rate(self) -> float:
        return TrainConfig.of(self.settings).recipe.learning_rate(self.step)

    def _cooling(self, steps: int | None, given: Mapping[str, Any]) -> dict[str, Any]:
        name, step = self.name, self.step
        require("schedule" in self.settings, f"The optimizer of {name} has a schedule of its own.")
        require(
            "epochs" not in given, "Give a cool-down's length as --cooldown-steps, not --epochs."
        )
        rate = given.get("lr", self._rate)
        require(
            rate, f"At step {step}, the learning rate of {name} is 0; take another, or give --lr."
        )
        usual = steps - step if steps else max(round(USUAL_SHARE * step), 1)
        length = given.get("cooldown_steps", usual)
        steps = steps or step + length
        require(
            0 < length <= steps - step,
            f"A cool-down of {length} steps does not fit between steps {step} and {steps}. --steps "
            "is the total, with those before the branch.",
        )
        schedule = {
            "schedule": "wsd",
            "warmup_start": 0,
            "warmup_steps": 0,
            "schedule_steps": steps,
        }
        for setting, value in schedule.items():
            require(
                given.get(setting, value) == value,
                f"A cool-down sets {setting} itself; for another schedule, give --branch-from.",
            )
        end = given.get("final_lr_fraction", 0.0)
        return schedule | {
            "lr": rate,
            "steps": steps,
            "cooldown_steps": length,
            "final_lr_fraction": end,
        }


def refuse_inside_its_source(given: Mapping[str, Any], run_dir: RunFolder) -> None:
    if found := (name := _named(given)) and find_run(locate(name)):
        source = found[0].path
        require(not holds(source, run_dir.path), f"The branch needs an --out outside {source}.")


def _named(given: Mapping[str, Any]) -> str | None:
    named = [given[flag] for flag in FLAGS if flag in given]
    require(len(named) < 2, "Give --branch-from or --cooldown-from, not both.")
    return next(iter(named), None)


def _copy_store(source: epath.Path, target: epath.Path) -> None:
    """The header says that a store is whole, so it comes last."""
    there = whole_header(target)
    require(
        there is None or there.made_by_a_run,
        f"{target} is a store that train did not write; move it, or choose another --out.",
    )
    remove(target / HEADER)
    for file in (file for file in files_under(source) if file.name != HEADER):
        make_folder((copy := target / file.relative_to(source)).parent)
        upload(file, copy)
    sync(target, deep=True)
    write_whole(target / HEADER, read_bytes(source / HEADER))
