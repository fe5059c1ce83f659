"""AdamW's state between PyTorch's state dict and ours, through the layouts' own tables."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge._files.pickles import lazy_tensor, to_tensor, write_pickle
from bridge._files.training import Training
from bridge._layouts import bare_names
from bridge._layouts.table import Layout, Table
from minillm_jax._errors import InputError, log, require, validated
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.initial import Shape
from minillm_jax._model.skeleton import check_shapes
from minillm_jax._storage.snapshot import Lazy, LazyArray, Optimizer, Snapshot
from minillm_jax._train.recipe import PICO_RECIPE, SCHEDULE, Recipe
from minillm_jax._train.settings import names

TRAINING_FILES = ("optimizer.pt",)


def import_optimizer(
    training: Training, layout: Layout, config: ModelConfig, where: object
) -> tuple[Optimizer, int]:
    """The state, and the steps that it has taken."""
    state_dict, scheduler = training
    where = f"the optimizer of {where}"
    require(
        isinstance(state_dict, dict) and state_dict.get("param_groups") and "state" in state_dict,
        f"There is no state dict in {where}; save optimizer.state_dict().",
    )
    shapes = Table(layout, config).shapes
    groups = [group for group in state_dict["param_groups"] if group["params"]]
    members = _members(groups, layout, config, where)
    settings = _hyperparameters(groups, members, shapes, where)
    states = {
        name: state_dict["state"].get(position, {})
        for group, group_names in zip(groups, members, strict=True)
        for position, name in zip(group["params"], group_names, strict=True)
    }
    steps = {int(state.get("step", 0)) for state in states.values()}
    require(
        len(steps) == 1,
        f"The tensors in {where} have taken {sorted(steps)} steps, as when some are frozen; "
        "convert without --with-optimizer.",
    )
    step = steps.pop()

    def moment(key: str) -> Lazy:
        if step == 0:
            return {
                name: LazyArray.of(np.broadcast_to(np.float32(0), shape))
                for name, shape in shapes.items()
            }
        found = {name: lazy_tensor(s[key], name, where) for name, s in states.items() if key in s}
        check_shapes(
            {name: array.shape for name, array in found.items()}, shapes, f"{key} of {where}"
        )
        return found

    mu, nu = (Table(layout, config).to_ours(moment(key)) for key in ("exp_avg", "exp_avg_sq"))
    settings |= _schedule(scheduler if isinstance(scheduler, dict) else {}, groups[0], step)
    log.warning(
        "Carried: AdamW's moments at step %d, %s. Not carried: %sclipping, batch size and the "
        "position in the data; `train` takes them as flags.",
        step,
        ", ".join(f"{name} {value}" for name, value in settings.items()),
        "" if "schedule" in settings else "the schedule (the learning rate is held), ",
    )
    return Optimizer(mu, nu, settings), step


def write_training(folder: Path, snapshot: Snapshot, layout: Layout) -> None:
    """Beside a folder's weights."""
    write_pickle(folder / "optimizer.pt", export_optimizer(snapshot, layout))


def export_optimizer(snapshot: Snapshot, layout: Layout) -> dict[str, Any]:
    """What `torch.optim.AdamW.load_state_dict` takes."""
    optimizer, config, step = snapshot.optimizer, snapshot.config, snapshot.step or 0
    assert optimizer is not None
    known = {name: optimizer.settings[name] for name in names(Recipe) if name in optimizer.settings}
    recipe = validated(Recipe, {"schedule": "constant"} | known, "The run's recipe")
    mu, nu = map(Table(layout, config).to_theirs, (optimizer.mu, optimizer.nu))
    state: dict[int, Any] = {}
    groups = []
    for index, members in enumerate(_grouped(Table(layout, config).shapes, recipe.decay)):
        positions = list(range(len(state), len(state) + len(members)))
        for position, name in zip(positions, members, strict=True):
            state[position] = {
                "step": to_tensor(LazyArray.of(np.array(step, np.float32))),
                "exp_avg": to_tensor(mu[name]),
                "exp_avg_sq": to_tensor(nu[name]),
            }
        groups.append(
            {
                "lr": recipe.learning_rate(step),
                "betas": (recipe.beta1, recipe.beta2),
                "eps": recipe.adam_eps,
                "weight_decay": 0.0 if index else recipe.weight_decay,
                **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
                **dict.fromkeys(("foreach", "fused")),
                "decoupled_weight_decay": True,
                **({"initial_lr": recipe.lr} if "schedule" in known else {}),
                "params": positions,
            }
        )
    left = {name: known[name] for name in (*SCHEDULE, "clip_norm") if name in known}
    log.warning(
        "Carried: AdamW's moments at step %d, its settings and its learning rate of %g, in %s. "
        "Not carried: %sthe position in the data.",
        *(step, groups[0]["lr"]),
        "one group" if recipe.decay == "all" else "two groups (matrices, then the rest)",
        "".join(f"{name} {value}, " for name, value in left.items()),
    )
    return {"state": state, "param_groups": groups}


def _grouped(shapes: Mapping[str, Shape], decay: str) -> list[list[str]]:
    if decay == "all":
        return [list(shapes)]
    return [[name for name in shapes if len(shapes[name]) == rank] for rank in (2, 1)]


def _members(
    groups: list[dict[str, Any]], layout: Layout, config: ModelConfig, where: str
) -> list[list[str]]:
    """The tensors of each group. PyTorch only numbers them, so a wrong guess would be silent."""
    shapes = Table(layout, config).shapes
    if all("param_names" in group for group in groups):
        bare = bare_names(
            layout, [name for group in groups for name in group["param_names"]], where
        )
        tied = {layout.head: layout.embed} if config.tie_embeddings else {}
        members = [[tied.get(bare[n], bare[n]) for n in group["param_names"]] for group in groups]
        check_shapes(
            {name: shapes.get(name, ()) for group in members for name in group}, shapes, where
        )
        return members
    sizes = [len(group["params"]) for group in groups]
    for decay in ("all", "matrices"):
        if list(map(len, members := _grouped(shapes, decay))) == sizes:
            return members
    raise InputError(
        f"The grouping of {where} ({sizes} tensors) is neither one group of all {len(shapes)}, nor "
        "the matrices and then the rest; build it from named_parameters(), so that it has names."
    )


def _hyperparameters(
    groups: list[dict[str, Any]], members: list[list[str]], shapes: Mapping[str, Shape], where: str
) -> dict[str, Any]:
    for group in groups:
        is_adam = {"betas", "eps", "amsgrad"} <= group.keys()
        require(is_adam, f"Only AdamW's state can be carried, and {where} is something else.")
        for option in ("amsgrad", "maximize"):
            require(not group.get(option), f"{option} is set in {where}, and ours has none.")
        require(
            group.get("decoupled_weight_decay", True) or not group["weight_decay"],
            f"The weight decay in {where} is Adam's L2 penalty, and ours is AdamW's.",
        )
    shared = {tuple(map(float, (group["lr"], *group["betas"], group["eps"]))) for group in groups}
    require(
        len(shared) == 1, f"The groups of {where} differ in lr, betas or eps; ours has one of each."
    )
    decays = {
        (len(shapes[name]), float(group["weight_decay"]))
        for group, group_names in zip(groups, members, strict=True)
        for name in group_names
    }
    rate = max(decay for _, decay in decays)
    only_matrices = len(groups) > 1 and decays == {(2, rate), (1, 0.0)}
    require(
        only_matrices or decays == {(2, rate), (1, rate)},
        f"The grouping of {where} decays neither everything alike nor just the matrices.",
    )
    settings = dict(zip(("lr", "beta1", "beta2", "adam_eps"), shared.pop(), strict=True))
    return settings | {"weight_decay": rate, "decay": "matrices" if only_matrices else "all"}


def _schedule(scheduler: Mapping[str, Any], group: Mapping[str, Any], step: int) -> dict[str, Any]:
    """One of ours that the scheduler describes, and that gives the learning rate it has reached."""
    for recipe in _possible_schedules(scheduler):
        if math.isclose(recipe.learning_rate(step), float(group["lr"]), rel_tol=1e-9):
            return {name: getattr(recipe, name) for name in ("lr", *SCHEDULE)}
    return {}


def _possible_schedules(scheduler: Mapping[str, Any], warmup: int = 0) -> Iterator[Recipe]:
    if len(phases := scheduler.get("_schedulers", ())) == 2 and "_milestones" in scheduler:
        # SequentialLR. Its warmup cannot start from exactly 0, so only what follows is ours.
        if scheduler["last_epoch"] >= scheduler["_milestones"][0]:
            yield from _possible_schedules(phases[1], scheduler["_milestones"][0])
        return
    peak = float(scheduler.get("base_lrs", [0])[0])
    if not peak:
        return
    start = Recipe(lr=peak, warmup_steps=warmup)
    if "T_max" in scheduler and 0 <= (final := scheduler["eta_min"] / peak) <= 1:
        yield dataclasses.replace(
            start, schedule_steps=warmup + scheduler["T_max"], final_lr_fraction=final
        )
    if scheduler.get("start_factor") == 1:
        steps, final = warmup + scheduler["total_iters"], scheduler["end_factor"]
        yield dataclasses.replace(
            start, schedule="linear", schedule_steps=steps, final_lr_fraction=final
        )
    if "lr_lambdas" in scheduler and scheduler["last_epoch"] not in (0, PICO_RECIPE.warmup_steps):
        # A lambda is not saved. At those two steps, other schedules give Pico's value too.
        yield dataclasses.replace(PICO_RECIPE, lr=peak)
